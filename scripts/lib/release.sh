# shellcheck shell=bash disable=SC2154  # root and cache come from install.sh.
# The release that the current code must stay compatible with. Sourced after install.sh, not run.

release_commit=f228f0f8026b992fe9e1254e6f27d7904ce8eed1
release_name=${release_commit:0:7}
# Holds the release's files in source/, and its binary as pgcourier.
release=$cache/release-$release_name

# Puts the files of the release's commit in $release/source.
need_release_source() {
    [ ! -d "$release/source" ] || return 0
    need git=git
    git -C "$root" cat-file -e "$release_commit^{commit}" 2>/dev/null ||
        die "the upgrade tests need the release's commit, $release_name, and this checkout does not have it
hint: in a shallow clone, run: git fetch --unshallow"
    rm -rf "$release/source.part"
    mkdir -p "$release/source.part"
    git -C "$root" archive "$release_commit" | tar -x -C "$release/source.part"
    mv "$release/source.part" "$release/source"
}

# Builds the release's binary unless it is cached, and exports its directory as PGCOURIER_TEST_RELEASE.
#
# The build uses this checkout's target directory, to reuse the dependencies that are compiled there.
# Two changes to a copy of the release's manifest keep it apart from the current build:
# - Its version gains "+COMMIT". Cargo names a workspace member's artifacts by its name, version and
#   path inside the workspace, so with an equal version it would take one checkout's for the other's.
# - src/main.rs is built as an example with a name of its own, so that debug/pgcourier is not
#   overwritten. An example also gets the dev-dependencies' features, as the tests' build does.
need_release() {
    export PGCOURIER_TEST_RELEASE=$release
    need_release_source
    [ ! -x "$release/pgcourier" ] || return 0
    need_rust
    say "Building release $release_name into $release"
    local copy=$release/build target=${CARGO_TARGET_DIR:-$root/target} example=pgcourier-$release_name
    rm -rf "$copy"
    cp -a "$release/source" "$copy"
    sed -i "s/^version = \"\(.*\)\"/version = \"\1+$release_name\"/" "$copy/Cargo.toml"
    sed -i "/^name = \"pgcourier/{n;s/\"\$/+$release_name\"/}" "$copy/Cargo.lock"
    printf '\n[[example]]\nname = "%s"\npath = "src/main.rs"\n' "$example" >>"$copy/Cargo.toml"
    # The tests' build has tokio/test-util. Without it, every crate that uses tokio would be compiled again.
    (cd "$root" && CARGO_INCREMENTAL=0 cargo build --locked --manifest-path "$copy/Cargo.toml" \
        --target-dir "$target" --example "$example" --features tokio/test-util)
    cp "$target/debug/examples/$example" "$copy/pgcourier"
    mv "$copy/pgcourier" "$release/pgcourier"
    rm -rf "$copy"
}
