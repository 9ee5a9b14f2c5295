//! The `pgcourier` command.

/// Messages are made on one thread and freed on another, which glibc's allocator is slow at. This
/// one replaces `malloc` too, for librdkafka's sake.
#[cfg(feature = "jemalloc")]
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

/// jemalloc reads its options from this C string. It would otherwise give each thread an arena, and
/// each arena keeps freed memory: twice as much in all on a machine with many cores.
#[cfg(feature = "jemalloc")]
#[expect(unsafe_code, reason = "it names a constant for the linker, and runs nothing")]
#[unsafe(export_name = "malloc_conf")]
static ALLOCATOR_OPTIONS: &[u8; 10] = b"narenas:1\0";

fn main() -> std::process::ExitCode {
    pgcourier::cli::main()
}
