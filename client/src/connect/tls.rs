//! TLS as libpq does it.
//!
//! This uses OpenSSL, like libpq. rustls refuses some certificates that psql accepts and that
//! PostgreSQL's manual tells people to make: X.509 version 1 certificates, those with the host name
//! only in the common name, and self-signed ones that are trusted as their own root.

use std::net::IpAddr;
use std::path::PathBuf;
use std::pin::Pin;

use anyhow::{Context, Result, bail, ensure};
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::PKey;
use openssl::ssl::{
    Ssl, SslContext, SslContextBuilder, SslFiletype, SslMethod, SslMode as Mode, SslVerifyMode,
    SslVersion,
};
use openssl::x509::store::X509Lookup;
use openssl::x509::verify::X509VerifyFlags;
use openssl::x509::{X509Ref, X509VerifyResult};
use tokio::net::TcpStream;
use tokio_openssl::SslStream;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

impl SslMode {
    pub(super) const NAMES: &[(&str, Self)] = &[
        ("disable", Self::Disable),
        ("allow", Self::Allow),
        ("prefer", Self::Prefer),
        ("require", Self::Require),
        ("verify-ca", Self::VerifyCa),
        ("verify-full", Self::VerifyFull),
    ];
}

/// The `ssl…` parameters. A file that does not exist is treated as not set. The files are read
/// again for each connection, so certificates can be rotated without a restart.
#[derive(Clone)]
pub(super) struct Tls {
    pub(super) mode: SslMode,
    /// `sslnegotiation=direct`: start the handshake without asking the server first.
    pub(super) direct: bool,
    pub(super) sni: bool,
    pub(super) only_1_3: bool,
    /// The file of trusted root certificates, or `None` for the system's.
    pub(super) roots: Option<PathBuf>,
    /// The certificate revocation list.
    pub(super) revoked: PathBuf,
    pub(super) cert: PathBuf,
    pub(super) key: PathBuf,
    pub(super) key_password: Option<String>,
}

impl Tls {
    /// Does the TLS handshake with `host`. Also returns the hash of the server's certificate, for
    /// SCRAM's channel binding.
    pub(super) async fn handshake(
        &self,
        socket: TcpStream,
        host: &str,
    ) -> Result<(SslStream<TcpStream>, Option<Vec<u8>>)> {
        let context = self.context()?;
        let mut ssl = Ssl::new(&context)?;
        if self.sni && host.parse::<IpAddr>().is_err() {
            ssl.set_hostname(host)?;
        }
        let mut stream = SslStream::new(ssl, socket)?;
        if let Err(error) = Pin::new(&mut stream).connect().await {
            let reason = stream.ssl().verify_result();
            if reason != X509VerifyResult::OK && context.verify_mode() != SslVerifyMode::NONE {
                bail!("the server's certificate is not trusted: {reason}");
            }
            return Err(error).context("the TLS handshake failed");
        }
        let certificate =
            stream.ssl().peer_certificate().context("the server has no certificate")?;
        ensure!(
            self.mode != SslMode::VerifyFull || is_for_host(&certificate, host),
            "the server's certificate is not for the host name {host:?}"
        );
        Ok((stream, end_point_hash(&certificate)))
    }

    fn context(&self) -> Result<SslContext> {
        let mut builder = SslContext::builder(SslMethod::tls_client())?;
        builder.set_min_proto_version(Some(if self.only_1_3 {
            SslVersion::TLS1_3
        } else {
            SslVersion::TLS1_2
        }))?;
        builder.set_mode(
            Mode::AUTO_RETRY | Mode::ACCEPT_MOVING_WRITE_BUFFER | Mode::ENABLE_PARTIAL_WRITE,
        );
        builder.set_read_ahead(true);
        builder.set_alpn_protos(b"\x0apostgresql")?;
        self.set_trusted_roots(&mut builder)?;
        if self.cert.exists() {
            let unusable = |path: &PathBuf| format!("cannot use {}", path.display());
            builder.set_certificate_chain_file(&self.cert).with_context(|| unusable(&self.cert))?;
            let bytes = std::fs::read(&self.key).with_context(|| unusable(&self.key))?;
            let password = self.key_password.as_deref().unwrap_or_default().as_bytes();
            let key = PKey::private_key_from_pem_passphrase(&bytes, password)
                .or_else(|_| PKey::private_key_from_der(&bytes))
                .ok()
                .with_context(|| {
                    format!("{}: not a key, or sslpassword is wrong", unusable(&self.key))
                })?;
            builder.set_private_key(&key).with_context(|| unusable(&self.key))?;
        }
        Ok(builder.build())
    }

    /// As in libpq, the certificate chain is verified in every `sslmode` if the root file exists.
    fn set_trusted_roots(&self, builder: &mut SslContextBuilder) -> Result<()> {
        match &self.roots {
            None => builder.set_default_verify_paths()?,
            Some(path) if path.exists() => {
                builder
                    .set_ca_file(path)
                    .with_context(|| format!("cannot use {}", path.display()))?;
            }
            Some(path) if self.mode >= SslMode::VerifyCa => bail!(
                "root certificate file {} does not exist; set sslrootcert to a file, or to \"system\"",
                path.display()
            ),
            Some(_) => return Ok(()),
        }
        if self.revoked.exists() {
            let store = builder.cert_store_mut();
            store.add_lookup(X509Lookup::file())?.load_crl_file(&self.revoked, SslFiletype::PEM)?;
            store.set_flags(X509VerifyFlags::CRL_CHECK | X509VerifyFlags::CRL_CHECK_ALL)?;
        }
        builder.set_verify(SslVerifyMode::PEER);
        Ok(())
    }
}

/// Whether the certificate names `host`. The common name is checked only if there is no subject
/// alternative name of the same kind as `host` (DNS name or IP address).
fn is_for_host(certificate: &X509Ref, host: &str) -> bool {
    let address = host.parse::<IpAddr>().ok().map(|address| match address {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    });
    let mut has_own_kind = false;
    for name in certificate.subject_alt_names().into_iter().flatten() {
        has_own_kind |=
            if address.is_some() { name.ipaddress().is_some() } else { name.dnsname().is_some() };
        if name.dnsname().is_some_and(|pattern| matches(pattern.as_bytes(), host))
            || name.ipaddress().is_some_and(|octets| Some(octets) == address.as_deref())
        {
            return true;
        }
    }
    let common = certificate.subject_name().entries_by_nid(Nid::COMMONNAME).next();
    !has_own_kind && common.is_some_and(|name| matches(name.data().as_slice(), host))
}

fn matches(pattern: &[u8], host: &str) -> bool {
    match (pattern.strip_prefix(b"*."), host.split_once('.')) {
        (Some(domain), Some((label, rest))) => {
            !label.is_empty() && domain.eq_ignore_ascii_case(rest.as_bytes())
        }
        _ => pattern.eq_ignore_ascii_case(host.as_bytes()),
    }
}

/// The certificate's hash, as RFC 5929 defines it for `tls-server-end-point` channel binding.
fn end_point_hash(certificate: &X509Ref) -> Option<Vec<u8>> {
    let digest =
        match certificate.signature_algorithm().object().nid().signature_algorithms()?.digest {
            Nid::MD5 | Nid::SHA1 => MessageDigest::sha256(),
            other => MessageDigest::from_nid(other)?,
        };
    Some(certificate.digest(digest).ok()?.to_vec())
}
