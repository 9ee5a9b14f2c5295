//! The commands' output: text and tables for people, JSON for scripts, and progress bars.

use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::Result;
use comfy_table::{Table, presets};
use indicatif::{ProgressBar, ProgressStyle};

use crate::store::status::Problem;

#[derive(Clone, Copy, clap::Args)]
pub(super) struct Form {
    /// Print JSON
    #[arg(long)]
    pub(super) json: bool,
}

/// Like `println!`, but does not panic when the pipe is closed, as with `pgcourier status | head`.
pub(super) fn print(text: impl std::fmt::Display) -> Result<()> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

pub(super) fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(serde_json::to_string_pretty(value)?)
}

pub(super) fn print_table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Result<()> {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(header.map(str::to_uppercase));
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| plain(&cell))));
    print(table.trim_fmt())
}

pub(super) fn print_problems<'a>(problems: impl IntoIterator<Item = &'a Problem>) -> Result<()> {
    problems.into_iter().try_for_each(|Problem { problem, fix, .. }| {
        print(format_args!("\n! {}\n  {}", plain(problem), plain(fix)))
    })
}

/// Escapes control characters, so that text from the database, such as a channel's name, cannot
/// send escape sequences to the terminal.
pub(super) fn plain(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() { c.escape_debug().to_string() } else { c.into() })
        .collect()
}

/// Shows progress on standard error: as a bar on a terminal, and otherwise as a line every five
/// seconds.
pub(super) struct Progress {
    bar: ProgressBar,
    printed: Instant,
}

impl Progress {
    pub(super) fn new(total: u64) -> Result<Self> {
        let style = ProgressStyle::with_template(
            "{bar:40} {human_pos} of about {human_len} rows, {eta} left {msg}",
        )?;
        Ok(Self { bar: ProgressBar::new(total).with_style(style), printed: Instant::now() })
    }

    pub(super) fn show(&mut self, done: u64, remark: &'static str) {
        let total = self.bar.length().unwrap_or_default().max(done);
        self.bar.set_length(total);
        self.bar.set_position(done);
        self.bar.set_message(remark);
        if !std::io::stderr().is_terminal() && self.printed.elapsed() > Duration::from_secs(5) {
            let _ = writeln!(std::io::stderr(), "{done} of about {total} rows {remark}");
            self.printed = Instant::now();
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
