//! What the numbers in a file's path say about the process that wrote it.

use std::path::{Path, PathBuf};

/// Words before a number that tell the processes of one job apart.
pub const PROCESS_WORDS: &[&str] =
    &["rank", "local", "tp", "pp", "dp", "worker", "gpu", "device", "proc", "process"];
pub const HOST_WORDS: &[&str] = &["node", "host", "machine"];
/// Words before a number that tell the files of one process apart.
pub const STEP_WORDS: &[&str] = &["step", "steps", "iter", "iteration", "epoch", "batch", "cycle"];
/// After these words, "rank" is not the rank in the job.
const OTHER_RANKS: &[&str] = &["local", "node", "tp", "pp", "dp", "ep", "mp", "lora"];
pub const MAX_RANK: i64 = 1 << 20;

#[derive(Clone, Debug, Default)]
pub struct FileName {
    /// The path below the folder that all the files share.
    pub text: String,
    /// The same, without its numbers or the ending of a compressed file.
    pub template: String,
    /// Each number, with the word before it.
    pub numbers: Vec<(String, i64)>,
}

impl FileName {
    pub fn new(path: &Path, folder: &Path) -> FileName {
        let text = path.strip_prefix(folder).unwrap_or(path).to_string_lossy().into_owned();
        let lower = text.to_lowercase();
        let (mut template, mut numbers) = (String::new(), Vec::new());
        let mut rest =
            [".gz", ".zst", ".zip"].iter().fold(&*lower, |rest, end| rest.trim_end_matches(end));
        while let Some(at) = rest.find(|c: char| c.is_ascii_digit()) {
            let (before, digits) = rest.split_at(at);
            rest = digits.trim_start_matches(|c: char| c.is_ascii_digit());
            let number = digits[..digits.len() - rest.len()].parse().unwrap_or(i64::MAX);
            numbers.push((last_word(before).to_owned(), number));
            template.extend([before, "\0"]);
        }
        FileName { text, template: template + rest, numbers }
    }

    /// The number in `rank10.pickle`, `trace-rank-10.json` or `rank_10/trace.json`.
    pub fn rank(&self) -> Option<i64> {
        self.number("rank").filter(|&rank| rank < MAX_RANK)
    }

    pub fn number(&self, word: &str) -> Option<i64> {
        self.numbers.iter().rfind(|(found, _)| found == word).map(|&(_, number)| number)
    }

    /// Whether one of `words` is in both names, with different numbers.
    pub fn differs_in(&self, other: &FileName, words: &[&str]) -> bool {
        self.numbers.iter().any(|(word, _)| {
            words.contains(&word.as_str())
                && other.number(word).is_some_and(|number| Some(number) != self.number(word))
        })
    }
}

fn last_word(text: &str) -> &str {
    let text = text.trim_end_matches(['-', '_', ' ', '=', '.', '#']);
    let mut words = text.rsplit(|c: char| !c.is_ascii_alphabetic());
    let word = words.next().unwrap_or_default();
    let qualifier = match word.strip_suffix("rank") {
        Some("") => words.next().unwrap_or_default(),
        Some(prefix) => prefix,
        None => return word,
    };
    if OTHER_RANKS.contains(&qualifier) { qualifier } else { "rank" }
}

/// The deepest folder that holds all of `paths`, and is not itself named as a rank.
pub fn common_folder<'a>(paths: impl Iterator<Item = &'a Path>) -> PathBuf {
    let folders = paths.map(|path| path.parent().unwrap_or(path));
    let shared = |a: &'a Path, b| {
        a.ancestors().find(|folder| Path::starts_with(b, folder)).unwrap_or(Path::new(""))
    };
    let mut folder = folders.reduce(shared).map(PathBuf::from).unwrap_or_default();
    let name = FileName::new(folder.file_name().unwrap_or_default().as_ref(), Path::new(""));
    if matches!(name.template.as_str(), "rank\0" | "rank_\0" | "rank-\0") {
        folder.pop();
    }
    folder
}
