-- The version is also kept in a function, because a dump of only the schema leaves `migrations` empty.

CREATE OR REPLACE FUNCTION @schema@.schema_version(OUT version integer, OUT oldest_relay integer)
LANGUAGE sql IMMUTABLE AS 'SELECT @version@, @oldest_relay@';
