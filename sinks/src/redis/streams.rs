//! The `redis-streams` sink, which delivers exactly once.
//!
//! One Lua script adds a batch's entries and updates the cursor. The cursor is a Redis hash, named
//! after the [`CheckpointKey`], with three fields:
//!
//! - `position` is the relay's position.
//! - `term` fences off a leader that has been replaced.
//! - `serial` counts the commits of the current claim.
//!
//! Suppose the relay sends commit 5. If Redis has serial 4, the script runs. If it has 5, the
//! client has sent the script twice, and it does nothing. If it has 3, a replica that missed commit
//! 4 was promoted. The script then fails, and the relay claims again and resumes from commit 3.

use std::collections::HashSet;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::join_all;
use redis::{FromRedisValue, Script, ScriptInvocation};

use super::connection::{Connection, Server};
use super::settings::{Settings, Topology};
use crate::{
    CheckpointKey, Claim, Commit, Failure, Format, InvalidSetting, Message, OnceSink, Rejection,
    Stored, headers,
};

static CLAIM: LazyLock<Script> = LazyLock::new(|| Script::new(CLAIM_SCRIPT));
static COMMIT: LazyLock<Script> = LazyLock::new(|| Script::new(COMMIT_SCRIPT));

const CLAIM_SCRIPT: &str = "#!lua
local term, position = unpack(redis.call('HMGET', KEYS[1], 'term', 'position'))
term = tonumber(term) or 0
if term < tonumber(ARGV[1]) then
  redis.call('HSET', KEYS[1], 'term', ARGV[1], 'serial', 0)
end
return {term, position}";

/// Redis does not roll back a script that fails halfway, so this one checks for every cause of
/// failure before its first write. The `#!lua` line makes Redis refuse the whole script when it is
/// out of memory or read-only.
///
/// - `KEYS` holds the cursor's key, then the stream key of each entry.
/// - `ARGV` holds the term, serial, position, trim strategy, trim threshold and whether entries
///   have headers. Then comes each entry: its body and, if entries have headers, the count of its
///   header names and values followed by those names and values.
/// - It returns the positions in `KEYS` of the keys that exist and are not streams. An empty list
///   means that the commit is stored.
///
/// Any call from Lua costs about as much as an XADD. So instead of calling TYPE on every key, it
/// calls XREAD on a thousand keys at once, which fails if one of them is not a stream.
const COMMIT_SCRIPT: &str = "#!lua
local call, keys, args = redis.call, KEYS, ARGV
local term, serial = unpack(call('HMGET', keys[1], 'term', 'serial'))
if term == args[1] and serial == args[2] then return {} end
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
    or redis.pcall('XREAD', 'STREAMS', unpack(read)) then
    for k = first, last do
      local kind = call('TYPE', keys[k]).ok
      if kind ~= 'stream' and kind ~= 'none' then unusable[#unusable + 1] = k end
    end
  end
end
if #unusable > 0 then return unusable end
if not redis.acl_check_cmd('XADD', keys[1], '*', 'f', 'v')
  or not redis.acl_check_cmd('HSET', keys[1], 'f', 'v') then
  return redis.error_reply('NOPERM the user needs the XADD and HSET commands')
end
local trim, threshold, headers, at = args[4], args[5], args[6] == '1', 7
for k = 2, #keys do
  local to = headers and at + 1 + args[at + 1] or at
  if trim == '' and not headers then
    call('XADD', keys[k], '*', 'message', args[at])
  elseif trim == '' then
    call('XADD', keys[k], '*', 'message', args[at], unpack(args, at + 2, to))
  else
    call('XADD', keys[k], trim, '~', threshold, '*', 'message', args[at], unpack(args, at + 2, to))
  end
  at = to + 1
end
call('HSET', keys[1], 'serial', args[2], 'position', args[3])
return {}";

/// Lua can unpack fewer than 8,000 values at once, and each header takes two.
const MAX_HEADERS: usize = 3_900;
/// The start of every cursor's key; see [`CheckpointKey`].
const CURSOR_PREFIX: &str = "pgcourier.";

/// Adds each message to a Redis stream, exactly once.
pub struct Streams {
    server: Arc<Server>,
    trim: Option<Trim>,
}

/// How much of a stream to keep. Redis removes only whole nodes of entries, so it keeps a little
/// more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Trim {
    /// This many entries.
    MaxLen(u64),
    /// Entries up to this age.
    MaxAge(Duration),
}

struct StreamsClaim {
    server: Arc<Server>,
    trim: Option<Trim>,
    cursor_key: String,
    term: i64,
    serial: i64,
}

impl Streams {
    /// Checks the settings. It connects when first used.
    pub fn new(settings: Settings, trim: Option<Trim>) -> Result<Self, InvalidSetting> {
        if settings.topology == Topology::Cluster
            && hash_tag(&settings.topic.fixed_prefix(0)).is_none()
        {
            return Err(InvalidSetting::new(
                "topic",
                "in a cluster a shard's streams and its cursor must share a slot",
                "start the topic with a hash tag, as in \"{{courier-{shard}}}:{channel}\"",
            ));
        }
        Ok(Self { server: Arc::new(Server::new(settings)?), trim })
    }
}

/// The `{…}` that decides a key's cluster slot, braces included.
fn hash_tag(key: &str) -> Option<&str> {
    let tag = &key[key.find('{')?..];
    Some(&tag[..=tag.find('}')?]).filter(|tag| tag.len() > 2)
}

async fn run<T: FromRedisValue>(
    server: &Server,
    call: &ScriptInvocation<'_>,
) -> Result<T, Failure> {
    let connection = server.connection().await?;
    let result = call.invoke_async(&mut connection.transport()).await;
    result.map_err(|error| match error.to_string() {
        // Before 7.0, Redis parses the `#!lua` line as Lua and reports a syntax error.
        text if text.contains("near '#'") => {
            Failure::unavailable("redis-streams needs Redis 7.0 or later, or Valkey")
        }
        _ => server.discard_after(&connection, &error),
    })
}

#[async_trait]
impl OnceSink for Streams {
    async fn claim(
        &self,
        key: &CheckpointKey,
        term: i64,
    ) -> Result<(Box<dyn Claim>, Stored), Failure> {
        let prefix = self.server.settings.topic.fixed_prefix(key.shard);
        let cursor_key = format!("{key}{}", hash_tag(&prefix).unwrap_or_default());
        let (stored_term, position) = run(&self.server, CLAIM.key(&cursor_key).arg(term)).await?;
        let claim = StreamsClaim {
            server: self.server.clone(),
            trim: self.trim,
            cursor_key,
            term,
            serial: 0,
        };
        Ok((Box::new(claim), Stored { term: stored_term, position }))
    }

    async fn check(&self) -> Result<(), Failure> {
        run(&self.server, &Script::new("#!lua\n").prepare_invoke()).await
    }
}

impl StreamsClaim {
    /// Adds the entry of `message` to `call`, and returns its stream's key.
    fn encode(
        &self,
        connection: &Connection,
        message: &Message,
        body: &mut Vec<u8>,
        call: &mut ScriptInvocation<'_>,
    ) -> Result<String, Rejection> {
        let Settings { topic, format, .. } = &self.server.settings;
        let key = topic.render(message)?;
        let installation = key.strip_prefix(CURSOR_PREFIX).and_then(|rest| rest.get(..32));
        if installation.is_some_and(|text| text.bytes().all(|byte| byte.is_ascii_hexdigit())) {
            return Err(Rejection::permanent(format!(
                "{key:?} is reserved for the relay's cursors"
            )));
        }
        body.clear();
        format.write(message, body);
        connection.check_size(body)?;
        call.key(&key).arg(&body[..]);
        if *format == Format::Raw {
            if message.headers.len() > MAX_HEADERS {
                return Err(Rejection::permanent(format!("more than {MAX_HEADERS} headers")));
            }
            let mut fields = Vec::new();
            headers::for_each(
                *format,
                message,
                |name| headers::escape_reserved(name, name == "message"),
                |name, value| fields.extend([name.to_owned(), value.to_owned()]),
            );
            call.arg(fields.len()).arg(fields);
        }
        Ok(key)
    }

    /// A call of the commit script, with everything but the entries.
    fn start_call(&self, serial: i64, position: &str) -> ScriptInvocation<'static> {
        let (strategy, threshold) = match self.trim {
            None => ("", 0),
            Some(Trim::MaxLen(entries)) => ("MAXLEN", entries),
            Some(Trim::MaxAge(age)) => {
                let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
                ("MINID", now.saturating_sub(age).as_millis() as u64)
            }
        };
        let mut call = COMMIT.key(&self.cursor_key);
        call.arg(self.term).arg(serial).arg(position).arg(strategy).arg(threshold);
        call.arg(self.server.settings.format == Format::Raw);
        call
    }

    /// Returns the indexes of the `keys` that the Redis user may not access.
    ///
    /// Redis refuses a whole script if one key is denied, and does not always say which. So this
    /// runs an empty script on each key.
    async fn denied_keys(&self, keys: &[String]) -> Result<Vec<usize>, Failure> {
        let connection = self.server.connection().await?;
        let probes = HashSet::<&String>::from_iter(keys).into_iter().map(|key| {
            let mut transport = connection.transport();
            async move {
                let reply = redis::cmd("EVAL")
                    .arg("return 0")
                    .arg(1)
                    .arg(key)
                    .exec_async(&mut transport)
                    .await;
                reply.is_err_and(|error| is_denied_key(&error.to_string())).then_some(key)
            }
        });
        let denied: HashSet<_> = join_all(probes).await.into_iter().flatten().collect();
        Ok((0..keys.len()).filter(|index| denied.contains(&keys[*index])).collect())
    }
}

fn is_denied_key(error: &str) -> bool {
    error.contains("permissions to access")
}

#[async_trait]
impl Claim for StreamsClaim {
    async fn commit(&mut self, messages: &[Message], position: &str) -> Result<Commit, Failure> {
        let connection = self.server.connection().await?;
        let mut call = self.start_call(self.serial + 1, position);
        let (mut keys, mut rejected) = (Vec::with_capacity(messages.len()), Vec::new());
        let mut body = Vec::new();
        for (index, message) in messages.iter().enumerate() {
            match self.encode(&connection, message, &mut body, &mut call) {
                Ok(key) => keys.push(key),
                Err(rejection) => rejected.push((index, rejection)),
            }
        }
        if !rejected.is_empty() {
            return Ok(Commit::Rejected(rejected));
        }
        let (unusable, reason) = match run::<Vec<usize>>(&self.server, &call).await {
            Ok(unusable) if unusable.is_empty() => {
                self.serial += 1;
                return Ok(Commit::Stored);
            }
            // Lua counts from 1, and the first key is the cursor's.
            Ok(positions) => (
                positions.iter().map(|position| position.saturating_sub(2)).collect(),
                "the Redis key exists and is not a stream",
            ),
            Err(failure) if is_denied_key(&failure.to_string()) => {
                match self.denied_keys(&keys).await? {
                    denied if denied.is_empty() => return Err(failure),
                    denied => (denied, "the Redis user may not write to this key"),
                }
            }
            Err(failure) => return Err(failure),
        };
        let rejected = unusable.into_iter().map(|index| (index, Rejection::transient(reason)));
        Ok(Commit::Rejected(rejected.collect()))
    }

    async fn verify(&mut self) -> Result<(), Failure> {
        let connection = self.server.connection().await?;
        let mut read = redis::cmd("HMGET");
        read.arg(&self.cursor_key).arg("term").arg("serial");
        match read.query_async::<(Option<i64>, Option<i64>)>(&mut connection.transport()).await {
            Ok(found) if found == (Some(self.term), Some(self.serial)) => Ok(()),
            Ok(_) => {
                Err(Failure::unavailable("Redis no longer has the cursor that this relay wrote"))
            }
            Err(error) => Err(self.server.discard_after(&connection, &error)),
        }
    }
}
