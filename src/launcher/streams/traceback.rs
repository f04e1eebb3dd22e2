//! Finds the exception in the output of a Python program that could not report it, as before it joins.

/// The line after the frames of the last traceback, such as `ValueError: bad batch`.
pub fn last_exception(lines: &[String]) -> Option<&str> {
    lines.windows(2).rev().find_map(|pair| {
        let line = without_rank(&pair[1]);
        let follows_frames = without_rank(&pair[0]).starts_with("  ");
        (follows_frames && is_class_name(class_of(line))).then_some(line)
    })
}

/// The exception's class, without its module.
pub fn class_of(exception: &str) -> &str {
    let path = exception.split(':').next().unwrap_or_default();
    match path.rsplit_once('.') {
        Some((module, class)) if !module.contains(' ') => class,
        _ => path,
    }
}

fn is_class_name(word: &str) -> bool {
    word.trim_start_matches('_').starts_with(char::is_uppercase)
        && word.chars().all(|c| c.is_alphanumeric() || c == '_')
}

/// PyTorch puts `[rank1]: ` before each line of a traceback.
pub fn without_rank(line: &str) -> &str {
    match line.split_once("]: ") {
        Some((prefix, rest)) if prefix.starts_with("[rank") => rest,
        _ => line,
    }
}
