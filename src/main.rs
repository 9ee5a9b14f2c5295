//! The `pgcourier` command.

/// Messages are made on one thread and freed on another, which glibc's allocator is slow at.
#[cfg(feature = "jemalloc")]
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

fn main() -> std::process::ExitCode {
    pgcourier::cli::main()
}
