//! The `pgcourier` command.

fn main() -> std::process::ExitCode {
    pgcourier::cli::main()
}
