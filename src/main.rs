//! The `pgcourier` command.

/// Messages are allocated on one thread and freed on another, which is slow with glibc's allocator.
/// jemalloc also replaces C's `malloc`, so that librdkafka uses it too.
#[cfg(feature = "jemalloc")]
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

/// jemalloc reads its options from this C string. By default it gives each thread its own arena, and
/// each arena holds on to freed memory. On a machine with many cores that doubles the memory used.
#[cfg(feature = "jemalloc")]
#[expect(unsafe_code, reason = "it names a constant for the linker, and runs nothing")]
#[unsafe(export_name = "malloc_conf")]
static ALLOCATOR_OPTIONS: &[u8; 10] = b"narenas:1\0";

fn main() -> std::process::ExitCode {
    pgcourier::cli::main()
}
