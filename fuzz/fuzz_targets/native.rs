//! gpuscope's own format. Checksums are made right again, or no mutation would reach a decoder.

#![no_main]

const PREAMBLE_BYTES: usize = 12;
const HEADER_BYTES: usize = 48;
const BODY_LENGTH_AT: usize = 20;
const CHECKSUMS_AT: usize = 40;

fn reseal(file: &mut [u8]) -> Option<()> {
    let mut rest = file.get_mut(PREAMBLE_BYTES..)?;
    loop {
        let (header, after) = rest.split_at_mut_checked(HEADER_BYTES)?;
        let length = u32::from_le_bytes(*header[BODY_LENGTH_AT..].first_chunk()?);
        let body;
        (body, rest) = after.split_at_mut((length as usize).min(after.len()));
        header[CHECKSUMS_AT..][..4].copy_from_slice(&crc32fast::hash(body).to_le_bytes());
        let (fields, checksum) = header.split_at_mut(CHECKSUMS_AT + 4);
        checksum.copy_from_slice(&crc32fast::hash(fields).to_le_bytes());
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut file = bytes.to_vec();
    // Some inputs keep their bad checksums, to reach the code that recovers from those.
    if !bytes.len().is_multiple_of(8) {
        reseal(&mut file);
    }
    gpuscope_fuzz::load(&file);
});
