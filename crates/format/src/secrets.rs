//! Masks passwords, tokens and keys in text such as a command line, a URL or JSON.
//!
//! Every string goes through [`mask_secrets`] as a trace is written, and again as one is read.
//! It is a single pass with no regular expressions, since that includes every kernel's name.

use std::borrow::Cow;
use std::ops::Range;

/// What stands in place of a secret.
pub const MASKED: &str = "***";

/// A name that ends in one of these holds a secret, whatever its value.
const SECRET_ENDINGS: &str = "password passwd passphrase secret secrets apikey accesskey secretkey \
    privatekey accountkey licensekey authorization cookie credential credentials";
/// These also have innocent uses, as in `--sort-key loss`, so the value has a say.
const AMBIGUOUS_WORDS: &str =
    "key keys token secret password pass pwd pw auth pat sig signature login";
/// Before `token`, these speak of a language model's tokens.
const TOKENIZER_WORDS: &str =
    "bos eos eod eot pad unk sep cls mask stop start end first last next per image special";
/// How well-known services begin their tokens.
const TOKEN_PREFIXES: &str = "hf_ sk- sk_live_ ghp_ gho_ ghs_ ghu_ ghr_ github_pat_ glpat- xoxb- \
    xoxp- xapp- AKIA ASIA AIza ya29. eyJ nvapi- wandb_v1_ pypi- npm_ dckr_pat_ gsk_";
const QUOTES: [char; 3] = ['\'', '"', '\\'];

/// `text` with [`MASKED`] in place of each secret. Masking it again changes nothing.
pub fn mask_secrets(text: &str) -> Cow<'_, str> {
    let (mut masked, mut copied, mut at) = (String::new(), 0, 0);
    while let Some(offset) = text.as_bytes()[at..].iter().position(|&byte| in_word(byte)) {
        let start = at + offset;
        at = start + first_word(&text[start..]).len();
        if let Some(secret) = secret_at(text, start..at).filter(|secret| !secret.is_empty()) {
            masked.extend([&text[copied..secret.start], MASKED]);
            (copied, at) = (secret.end, secret.end);
        }
    }
    if copied == 0 { text.into() } else { (masked + &text[copied..]).into() }
}

/// Whether a setting of this name, such as `WANDB_API_KEY`, holds a secret if it has this value.
pub fn is_secret(name: &str, value: &str) -> bool {
    let first = first_word(value);
    let variable = value.strip_prefix('$').map(|rest| first_word(rest.trim_start_matches('{')));
    if listed("true false none null", first) || variable.is_some_and(is_upper_case) {
        return false;
    }
    let words: Vec<_> = name.split(['-', '_', '.']).filter(|word| !word.is_empty()).collect();
    let joined = words.concat().to_ascii_lowercase();
    if SECRET_ENDINGS.split(' ').any(|ending| joined.ends_with(ending)) {
        return true;
    }
    if (1..8).contains(&first.len()) && first.parse::<f64>().is_ok() {
        return false;
    }
    let (flag, compound) = (name.starts_with('-'), words.len() > 1);
    let plain = first.len() < 12 && first.bytes().all(|b| b.is_ascii_lowercase() || b == b'_');
    let by_name = match words[..] {
        [.., kind, _] if listed(TOKENIZER_WORDS, kind) => false,
        _ if joined.ends_with("token") => flag || name != "token" || !plain,
        [.., last] if listed("key pass pwd pw auth pat", last) => {
            (compound && is_upper_case(name)) || (flag && !(plain && last == "key"))
        }
        _ => false,
    };
    by_name || (words.iter().any(|word| listed(AMBIGUOUS_WORDS, word)) && looks_random(first))
}

/// The secret that the word at `word` is, or introduces.
fn secret_at(text: &str, word: Range<usize>) -> Option<Range<usize>> {
    let (before, name, after) = (&text[..word.start], &text[word.clone()], &text[word.end..]);
    if name.len() >= 20 && is_known_token(name) {
        return Some(word);
    }
    if let Some(address) = after.strip_prefix("://") {
        return url_password(address).map(|r| word.end + 3 + r.start..word.end + 3 + r.end);
    }
    let mut value = value_after(name, after)?;
    // The quotes may be nested, as in a shell's `'"'"'` or JSON's `\"`.
    let quote = &value[..value.len() - value.trim_start_matches(QUOTES).len()];
    value = &value[quote.len()..];
    let in_query = before.ends_with(['?', '&']) && listed(AMBIGUOUS_WORDS, name);
    if matches!(name, "-u" | "--user") {
        value = value[first_word(value).len()..].strip_prefix(':')?;
        value.starts_with(|c: char| !c.is_ascii_digit()).then_some(())?;
    } else if !(in_query || name.eq_ignore_ascii_case("bearer") || is_secret(name, value)) {
        return None;
    }
    if let Some(rest) = value[first_word(value).len()..].strip_prefix(' ')
        && listed("bearer basic token", first_word(value))
    {
        value = rest;
    }
    // In `'--password=a b'` the quote is around the name too. After `sh -c` it is around a script.
    let outer = before.strip_suffix(['\'', '"']).filter(|rest| !rest.ends_with("c "));
    let length = match outer {
        _ if matches!(quote, "''" | "\"\"") => 0,
        _ if !quote.is_empty() => quoted_length(value, quote),
        Some(rest) if !after.starts_with(QUOTES) => quoted_length(value, &before[rest.len()..]),
        _ => bare_length(value, before),
    };
    let start = text.len() - value.len();
    Some(start..start + length)
}

/// What follows `name=`, `name: `, `"name": `, `--name ` or `"--name", `.
fn value_after<'a>(name: &str, after: &'a str) -> Option<&'a str> {
    let rest = after.trim_start_matches(QUOTES).trim_start_matches(' ');
    if let Some(value) = rest.strip_prefix(['=', ':']).filter(|value| !value.starts_with(':')) {
        // `TOKEN= python` sets it to nothing.
        return Some(if after.starts_with('=') { value } else { value.trim_start() });
    }
    if !(name.starts_with('-') || name == "login" || name.eq_ignore_ascii_case("bearer")) {
        return None;
    }
    let rest = after.trim_start_matches(QUOTES);
    let value = rest.trim_start_matches(|c: char| c.is_whitespace() || ",\\\0".contains(c));
    (value.len() < rest.len() && !value.trim_start_matches(QUOTES).starts_with("--"))
        .then_some(value)
}

/// Up to the closing quote, or all of a text that was cut short.
fn quoted_length(value: &str, quote: &str) -> usize {
    let escaped = |at: usize| match quote {
        "'" => value[at..].starts_with("'\"'\"'") || value[..at].ends_with("'\""),
        _ => value[..at].ends_with('\\'),
    };
    let mut ends = value.match_indices(quote).map(|(at, _)| at);
    ends.find(|&at| !escaped(at)).unwrap_or(value.len())
}

/// Up to a space, or the next item of the list that `before` shows the value to be in.
fn bare_length(value: &str, before: &str) -> usize {
    let separator = match before.chars().next_back() {
        Some('?' | '&') => '&',
        Some(',' | '{' | '"') => ',',
        Some(';') => ';',
        _ => '\0',
    };
    let end = value.find(|c: char| c.is_whitespace() || c == separator).unwrap_or(value.len());
    value[..end].trim_end_matches(['\'', '"', '\\', ',', ';', ')', ']', '}']).len()
}

/// The secret in what follows `://`. People leave `/` and `@` unescaped in passwords.
fn url_password(address: &str) -> Option<Range<usize>> {
    let address = address.split("//").next()?.split([' ', '\n', '\0', '"']).next()?;
    if let Some(path) = address.strip_prefix("hooks.slack.com/") {
        return Some(address.len() - path.len()..address.trim_end_matches(QUOTES).len());
    }
    let authority = address.split('/').next()?;
    let has_port = |(_, port): (_, &str)| first_word(port).parse::<u16>().is_ok();
    let end = match authority.rfind('@') {
        None if !has_port(authority.rsplit_once(':')?) => address.find('@')?,
        end => end?,
    };
    let user = address[..end].split(':').next()?;
    Some(if looks_random(user) { 0 } else { end.min(user.len() + 1) }..end)
}

fn is_known_token(word: &str) -> bool {
    let mut rests = TOKEN_PREFIXES.split(' ').filter_map(|prefix| word.strip_prefix(prefix));
    rests.any(|rest| rest.split(['-', '_', '.']).any(|run| run.len() >= 16) && looks_random(rest))
}

/// Whether it has a run of letters and digits that is unlike a word.
fn looks_random(text: &str) -> bool {
    text.split(|c: char| !c.is_ascii_alphanumeric()).any(|run| {
        let digits = run.bytes().filter(u8::is_ascii_digit).count();
        run.len() >= if (1..run.len()).contains(&digits) { 10 } else { 16 }
    })
}

fn in_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-' | b'.')
}

fn first_word(text: &str) -> &str {
    &text[..text.bytes().position(|byte| !in_word(byte)).unwrap_or(text.len())]
}

fn is_upper_case(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_uppercase()) && !name.contains(char::is_lowercase)
}

fn listed(words: &str, word: &str) -> bool {
    words
        .as_bytes()
        .split(|&byte| byte == b' ')
        .any(|one| one.eq_ignore_ascii_case(word.as_bytes()))
}
