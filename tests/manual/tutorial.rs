//! Runs the commands of docs/tutorial.md in one shell, as a reader would.
//!
//! Each `sh` block is a step. If a `text` block follows it, that is the output to expect; otherwise
//! the step must print nothing.

use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use crate::support::{Db, Process, built, free_port, setting};

const PAGE: &str = include_str!("../../docs/tutorial.md");

/// Printed after each step, so that the shell's output can be split by step.
const END_OF_STEP: &str = "--- end of step ---";

struct Step {
    commands: String,
    output: &'static str,
}

fn steps() -> Vec<Step> {
    let mut steps = Vec::new();
    for block in PAGE.split("```").skip(1).step_by(2) {
        match block.split_once('\n').unwrap() {
            ("sh", commands) => steps.push(Step { commands: commands.into(), output: "" }),
            ("text", output) => steps.last_mut().unwrap().output = output,
            (language, _) => panic!("the tutorial has a {language:?} block, which is not tested"),
        }
    }
    steps
}

/// Whether `printed` is what the page shows. Column alignment is ignored, and `…` stands for any
/// text without white space or a double quote.
fn is_as_shown(printed: &str, shown: &str) -> bool {
    let (printed, shown) = (words_by_line(printed), words_by_line(shown));
    printed.len() == shown.len()
        && printed.iter().zip(&shown).all(|(printed, shown)| line_matches(printed, shown))
}

fn words_by_line(text: &str) -> Vec<String> {
    text.trim().lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")).collect()
}

fn line_matches(printed: &str, shown: &str) -> bool {
    let Some((before, after)) = shown.split_once('…') else { return printed == shown };
    let Some(rest) = printed.strip_prefix(before) else { return false };
    rest.char_indices()
        .take_while(|(_, c)| !matches!(c, ' ' | '"'))
        .any(|(at, c)| line_matches(&rest[at + c.len_utf8()..], after))
}

/// Kills the shell's process group when dropped, because a failed step leaves the relay running.
struct ProcessGroup(Pid);

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        // After a successful run the group is already empty, which is reported as an error.
        let _ = killpg(self.0, Signal::SIGKILL);
    }
}

#[tokio::test]
async fn the_tutorials_commands_print_what_it_shows() {
    let db = Db::empty().await;
    // The tutorial's Redis keys have fixed names, so it gets a server of its own.
    let port = free_port();
    let mut redis = Command::new("redis-server");
    redis.args(["--bind", "127.0.0.1", "--port", &port.to_string(), "--save", ""]);
    let _redis = Process::serve(redis.current_dir(db.directory.path()), port).await;

    let mut steps = steps();
    for (shown, actual) in [
        ("postgres://localhost/shop", db.url.clone()),
        ("redis://localhost:6379", format!("redis://127.0.0.1:{port}")),
    ] {
        assert!(steps[0].commands.contains(shown), "the first step no longer sets {shown}");
        steps[0].commands = steps[0].commands.replace(shown, &actual);
    }
    let mut script = String::from("exec 2>&1; set -euo pipefail\n");
    for step in &steps {
        // `set -e` alone would overlook a failure on the left of `&&`.
        script += &format!("{}test $? = 0; echo '{END_OF_STEP}'\n", step.commands);
    }

    let path = format!(
        "{}:{}:{}",
        built("pgcourier").parent().unwrap().display(),
        setting("PSQL").strip_suffix("/psql").unwrap(),
        std::env::var("PATH").unwrap()
    );
    let mut bash = Command::new("bash");
    bash.args(["-c", &script]).current_dir(db.directory.path()).process_group(0);
    let mut shell =
        Process::spawn(bash.env_clear().env("PATH", path).env("HOME", db.directory.path()));
    let _group = ProcessGroup(Pid::from_raw(shell.id() as i32));
    let exit_code = shell.exit_code().await;

    let output = shell.output();
    let log = std::fs::read_to_string(db.directory.path().join("relay.log")).unwrap_or_default();
    for (step, printed) in steps.iter().zip(output.split(END_OF_STEP)) {
        assert!(
            is_as_shown(printed, step.output),
            "{}\nprinted:\n{printed}\nbut the tutorial shows:\n{}\nrelay.log:\n{log}",
            step.commands,
            step.output
        );
    }
    let finished = output.matches(END_OF_STEP).count();
    assert_eq!((exit_code, finished), (Some(0), steps.len()), "{output}\nrelay.log:\n{log}");
}

#[test]
fn an_ellipsis_stands_for_one_value_only() {
    let shown = r#"{"id":"…","offset":1}"#;
    assert!(is_as_shown("{\"id\":\"0b9f\",\"offset\":1}\n", shown));
    assert!(!is_as_shown(r#"{"id":"0b9f","offset":2}"#, shown));
    assert!(!is_as_shown(r#"{"id":"0b9f","key":"7","offset":1}"#, shown));
    assert!(!is_as_shown("", shown));
}
