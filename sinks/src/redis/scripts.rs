//! The Lua scripts of the `redis-streams` sink, and how to call them.

use std::sync::LazyLock;

use redis::{Pipeline, Script, ScriptInvocation, Value};

use super::master::Master;
use super::refusal;
use crate::Failure;

pub(super) static CHECK: LazyLock<Script> = LazyLock::new(|| Script::new(CHECK_SCRIPT));
pub(super) static CLAIM: LazyLock<Script> = LazyLock::new(|| Script::new(CLAIM_SCRIPT));
pub(super) static COMMIT: LazyLock<Script> = LazyLock::new(|| Script::new(COMMIT_SCRIPT));

/// A commit with this serial does nothing. It shows whether Redis would run the script.
pub(super) const DRY_RUN: i64 = 0;
/// Half of the lowest `proto-max-bulk-len` that Redis allows.
const PIECE_BYTES: usize = 512 << 10;

const CHECK_SCRIPT: &str = "#!lua\n";

const CLAIM_SCRIPT: &str = "#!lua
local term, position, ahead = unpack(redis.call('HMGET', KEYS[1], 'term', 'position', 'ahead'))
term = tonumber(term) or 0
if term < tonumber(ARGV[1]) then
  redis.call('HSET', KEYS[1], 'term', ARGV[1], 'serial', 0)
end
return {term, position, ahead or ''}";

/// Redis does not roll back a script that fails halfway, so this one checks for every foreseeable
/// cause of failure before its first write. The `#!lua` line makes Redis refuse the whole script when
/// it is out of memory or read-only.
///
/// - `KEYS` holds the cursor's key, then the stream key of each entry.
/// - `ARGV` holds the term, serial, trim strategy, trim threshold and whether entries have headers.
///   Then come three values [in pieces](add_in_pieces): the position, the new value of `ahead`, and
///   the entries' fingerprints. Then comes each entry: its body and, if entries have headers, the
///   count of its header names and values followed by those names and values.
/// - It returns a list of positions in `KEYS`, which is empty if the commit is stored, and an error.
///   Without an error, those keys exist and are not streams. With one, the XADD to that key failed,
///   and the entries before it are stored and added to `ahead`.
///
/// Any call from Lua costs about as much as an XADD. So instead of calling TYPE on every key, it
/// calls XREAD on a thousand keys at once, which fails if one of them is not a stream.
const COMMIT_SCRIPT: &str = "#!lua
local call, try, keys, args = redis.call, redis.pcall, KEYS, ARGV
if args[2] == '0' then return end
local term, serial, ahead = unpack(call('HMGET', keys[1], 'term', 'serial', 'ahead'))
if term ~= args[1] or tonumber(serial) ~= args[2] - 1 then
  return redis.error_reply('FENCED the stored cursor is not the one that this relay wrote')
end
local unusable = {}
for first = 2, #keys, 1000 do
  local last = math.min(first + 999, #keys)
  local count = last - first + 1
  local read = {unpack(keys, first, last)}
  for n = count + 1, 2 * count do read[n] = '$' end
  if not redis.acl_check_cmd('XREAD', 'STREAMS', keys[first], '$')
    or try('XREAD', 'STREAMS', unpack(read)) then
    for k = first, last do
      local kind = call('TYPE', keys[k]).ok
      if kind ~= 'stream' and kind ~= 'none' then unusable[#unusable + 1] = k end
    end
  end
end
if #unusable > 0 then return {unusable, false} end
if not redis.acl_check_cmd('XADD', keys[1], '*', 'f', 'v')
  or not redis.acl_check_cmd('HSET', keys[1], 'f', 'v') then
  return redis.error_reply('NOPERM the user needs the XADD and HSET commands')
end
local trim, threshold, headers, at = args[3], args[4], args[5] == '1', 6
local joined = {}
for n = 1, 3 do
  joined[n] = table.concat(args, '', at + 1, at + args[at])
  at = at + args[at] + 1
end
local position, still_ahead, fingerprints = unpack(joined)
for k = 2, #keys do
  local to, added = headers and at + 1 + args[at + 1] or at
  if trim == '' and not headers then
    added = try('XADD', keys[k], '*', 'message', args[at])
  elseif trim == '' then
    added = try('XADD', keys[k], '*', 'message', args[at], unpack(args, at + 2, to))
  else
    added = try('XADD', keys[k], trim, '~', threshold, '*', 'message', args[at], unpack(args, at + 2, to))
  end
  if type(added) == 'table' then
    call('HSET', keys[1], 'serial', args[2], 'ahead', (ahead or '') .. fingerprints:sub(1, 16 * (k - 2)))
    return {{k}, added.err}
  end
  at = to + 1
end
call('HSET', keys[1], 'serial', args[2], 'position', position, 'ahead', still_ahead)
return {{}, false}";

/// Adds a value of any length, as a count of pieces and then the pieces. `proto-max-bulk-len` limits
/// the arguments that a client sends, but not what a script joins and stores.
pub(super) fn add_in_pieces(call: &mut ScriptInvocation<'_>, value: &[u8]) {
    call.arg(value.len().div_ceil(PIECE_BYTES));
    for piece in value.chunks(PIECE_BYTES) {
        call.arg(piece);
    }
}

/// Returns the script's reply, which may be an error.
pub(super) async fn run(master: &Master, call: &ScriptInvocation<'_>) -> Result<Value, Failure> {
    let reply = run_once(master, call).await?;
    if !matches!(&reply, Value::ServerError(error) if error.code() == "NOSCRIPT") {
        return Ok(reply);
    }
    // All of them, or the first commit would be sent twice, however large it is.
    let mut load = Pipeline::new();
    for script in [CHECK_SCRIPT, CLAIM_SCRIPT, COMMIT_SCRIPT] {
        load.cmd("SCRIPT").arg("LOAD").arg(script);
    }
    for reply in master.request(load).await? {
        let Value::ServerError(error) = reply else { continue };
        return Err(match refusal::text(&error) {
            // Before 7.0, Redis parses the `#!lua` line as Lua and reports a syntax error.
            text if text.contains("near '#'") => {
                master.failed("redis-streams needs Redis 7.0 or later, or Valkey")
            }
            text => master.failed(text),
        });
    }
    run_once(master, call).await
}

async fn run_once(master: &Master, call: &ScriptInvocation<'_>) -> Result<Value, Failure> {
    let mut request = Pipeline::new();
    request.invoke_script(call);
    Ok(master.request(request).await?.pop().unwrap_or_default())
}
