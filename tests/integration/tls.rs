//! TLS: what it hides, whom it refuses, and its files. The tests of cuts, kills and restarts are with their plain twins.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier};
use std::time::SystemTime;
use std::{fs, thread};

use coordination_service::Code::*;
use coordination_service::{Agent, Coordinator, CoordinatorBuilder, Relay, Store, StoreBuilder};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned,
};

use crate::support::authority::{Authority, Issued};
use crate::support::process::*;
use crate::support::proxy::Proxy;
use crate::support::raw::{Raw, frame, hello};
use crate::support::*;

const HOST: &str = "127.0.0.1";

fn with_token() -> CoordinatorBuilder {
    tasks(1).token(TOKEN).tls(true)
}

fn with_certificate(issued: &Issued) -> CoordinatorBuilder {
    tasks(1).tls_cert(&issued.cert).tls_key(&issued.key)
}

fn by_token(address: SocketAddr) -> StoreBuilder {
    Store::builder(address).token(TOKEN).tls(true)
}

fn by_authority(coordinator: &Coordinator, authority: &Authority) -> StoreBuilder {
    Store::builder(coordinator.address()).tls_ca(&authority.file)
}

#[allow(deprecated, reason = "it is the provider that the library has")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn read_pem<T: PemObject>(path: &str) -> T {
    let text = fs::read_to_string(path).unwrap();
    T::from_pem_slice(text.trim_start_matches('\u{feff}').as_bytes()).unwrap()
}

/// A TLS client that is not the library's.
fn dial(address: SocketAddr, authority: &Authority) -> StreamOwned<ClientConnection, TcpStream> {
    let mut roots = RootCertStore::empty();
    roots.add(read_pem(&authority.file)).unwrap();
    let config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    let tls = ClientConnection::new(config.into(), address.ip().into()).unwrap();
    let socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(LONG)).unwrap();
    StreamOwned::new(tls, socket)
}

fn accept(listener: &TcpListener, issued: &Issued) -> StreamOwned<ServerConnection, TcpStream> {
    let (cert, key): (CertificateDer, PrivateKeyDer) =
        (read_pem(&issued.cert), read_pem(&issued.key));
    // This does not check that the key is the certificate's.
    let key = provider().key_provider.load_private_key(key).unwrap();
    let identity = SingleCertAndKey::from(CertifiedKey::new(vec![cert], key));
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(identity));
    let (socket, _) = listener.accept().unwrap();
    socket.set_read_timeout(Some(LONG)).unwrap();
    StreamOwned::new(ServerConnection::new(config.into()).unwrap(), socket)
}

/// The fields of the next frame.
fn receive(source: &mut impl Read) -> Vec<u8> {
    let mut length = [0; 4];
    source.read_exact(&mut length).unwrap();
    let mut body = vec![0; u32::from_be_bytes(length) as usize];
    source.read_exact(&mut body).unwrap();
    body.split_off(4)
}

fn pass_on(from: &mut impl Read, to: &mut impl Write) -> Vec<u8> {
    let fields = receive(from);
    to.write_all(&frame(&fields, &[])).unwrap();
    fields
}

/// The proof that PROTOCOL.md describes.
fn proof(prover: u8, binding: &[u8], challenge: &[u8], hello: &[u8]) -> Vec<u8> {
    use hmac::{Hmac, KeyInit, Mac};
    let mac = Hmac::<sha2::Sha256>::new_from_slice(TOKEN.as_bytes()).unwrap();
    let message = [&[prover], binding, &challenge[1..], hello].concat();
    mac.chain_update(message).finalize().into_bytes().to_vec()
}

#[test]
fn a_recording_of_the_wire_holds_no_key_value_or_token() {
    for tls in [false, true] {
        let coordinator = serve(with_token().tls(tls));
        let proxy = Proxy::to(coordinator.address());
        *proxy.faults.recording.lock() = Some(Vec::new());
        let agent = Agent::builder(proxy.address, 0).token(TOKEN).tls(tls);
        let agent = agent.connect().unwrap();
        let value = "a-private-value".repeat(20_000);
        agent.store().set("a-private-key", &value).unwrap();
        assert!(agent.store().get("a-private-key", LONG).unwrap() == value.as_bytes());
        agent.shutdown().unwrap();

        let recording = proxy.faults.recording.lock().take().unwrap();
        assert!(recording.len() > 2 * value.len());
        let text = String::from_utf8_lossy(&recording);
        let found =
            ["a-private-key", "a-private-value", "worker", TOKEN].map(|it| text.contains(it));
        assert_eq!(found, [!tls, !tls, !tls, false]);
    }
}

#[test]
fn both_ends_refuse_a_proxy_that_opens_the_session() {
    let authority = Authority::new();
    let issued = authority.issue(HOST);
    let coordinator = serve(with_certificate(&issued).token(TOKEN));
    let listener = TcpListener::bind((HOST, 0)).unwrap();
    let connect = || {
        Agent::builder(listener.local_addr().unwrap(), 0)
            .token(TOKEN)
            .tls(true)
            .connect()
    };
    thread::scope(|scope| {
        let agent = scope.spawn(connect);
        let mut front = accept(&listener, &issued);
        let mut back = dial(coordinator.address(), &authority);
        pass_on(&mut front, &mut back);
        pass_on(&mut back, &mut front);
        pass_on(&mut front, &mut back);
        assert_eq!(pass_on(&mut back, &mut front)[..2], [0x05, 16]);
        fails(
            agent.join().unwrap(),
            Unauthenticated,
            &["something between the two"],
        );
    });

    // The proxy is helped past the coordinator, so that the agent gets a true Welcome of another session.
    thread::scope(|scope| {
        let agent = scope.spawn(connect);
        let mut front = accept(&listener, &issued);
        let mut back = dial(coordinator.address(), &authority);
        let hello = pass_on(&mut front, &mut back);
        let challenge = pass_on(&mut back, &mut front);
        receive(&mut front);
        let label = b"EXPORTER-Channel-Binding";
        let binding = back
            .conn
            .export_keying_material([0; 32], label, None)
            .unwrap();
        let response = [vec![0x03], proof(0x11, &binding, &challenge, &hello)].concat();
        back.write_all(&frame(&response, &[])).unwrap();
        let welcome = pass_on(&mut back, &mut front);
        assert_eq!(welcome[..2], [0x04, 1]);
        assert_eq!(welcome[2..34], proof(0x12, &binding, &challenge, &hello));
        fails(
            agent.join().unwrap(),
            Unauthenticated,
            &["could not prove the token"],
        );
    });
}

#[test]
fn neither_end_falls_back() {
    let setting = &["uses TLS", "--tls", "COORDINATOR_TLS=1"];
    let (encrypted, plain) = (serve(with_token()), serve(tasks(1).token(TOKEN).tls(false)));
    fails(
        by_token(encrypted.address()).tls(false).connect(),
        Unauthenticated,
        setting,
    );
    fails(
        by_token(plain.address()).connect(),
        Unauthenticated,
        &["uses TLS", "--no-tls", "COORDINATOR_TLS=0"],
    );
    let plain = Raw::send(encrypted.address(), &hello([2, 2], 7, None, None));
    has(&plain.until_closed(), setting);
}

#[test]
fn a_token_that_stands_alone_must_be_long_and_right() {
    let coordinator = serve(with_token());
    let (address, short) = (coordinator.address(), &TOKEN[..31]);
    let advice = &["at least 32", "has 31", "coordinator token"];
    fails(
        with_token().token(short).bind("127.0.0.1:0"),
        InvalidArgument,
        advice,
    );
    fails(
        by_token(address).token(short).connect(),
        InvalidArgument,
        advice,
    );
    fails(
        tasks(1).no_auth(true).tls(true).bind("127.0.0.1:0"),
        InvalidArgument,
        &["there is none"],
    );
    fails(
        Store::builder(address).no_auth(true).tls(true).connect(),
        InvalidArgument,
        &["there is none"],
    );
    let wrong = by_token(address).token(TOKEN.to_uppercase()).connect();
    fails(wrong, Unauthenticated, &["not the coordinator's"]);
}

#[test]
fn a_bad_file_is_named() {
    let authority = Authority::new();
    let (good, other) = (authority.issue(HOST), authority.issue("other"));
    let expired = authority.issue_until(HOST, 2001);
    let backwards = authority.issue_until(HOST, 1972);
    let absent = authority.scratch.path("absent");
    for (cert, key, words) in [
        (&absent, &good.key, [&absent, "cannot be read"]),
        (&good.key, &good.key, [&good.key, "no certificate"]),
        (&good.cert, &good.cert, [&good.cert, "no unencrypted key"]),
        (&good.cert, &other.key, [&other.key, "is not the key of"]),
        (
            &expired.cert,
            &expired.key,
            [&expired.cert, "expired at 2001-01-01"],
        ),
        (
            &backwards.cert,
            &backwards.key,
            [&backwards.cert, "has expired"],
        ),
    ] {
        let coordinator = tasks(1).tls_cert(cert).tls_key(key);
        fails(coordinator.bind("127.0.0.1:0"), InvalidArgument, &words);
    }
    let without_key = tasks(1).tls_cert(&good.cert).bind("127.0.0.1:0");
    fails(without_key, InvalidArgument, &["--tls-key"]);
    let coordinator = serve(with_certificate(&good));
    let store = Store::builder(coordinator.address()).tls_ca(&good.key);
    fails(
        store.connect(),
        InvalidArgument,
        &["authority file", &good.key],
    );
}

#[test]
fn a_client_checks_the_authority_the_name_and_the_dates() {
    let authority = Authority::new();
    let coordinator = serve(with_certificate(&authority.issue("n01.test")));
    let other = Authority::new();
    let stranger = by_authority(&coordinator, &other).tls_name("n01.test");
    fails(
        stranger.connect(),
        Unauthenticated,
        &["not signed", "--tls-ca"],
    );
    let by_address = by_authority(&coordinator, &authority).connect();
    fails(
        by_address,
        Unauthenticated,
        &["another name", "--tls-name", "n01.test"],
    );
    let named = by_authority(&coordinator, &authority).tls_name(" N01.test\n");
    named.connect().unwrap().set("k", "v").unwrap();
    assert_eq!(coordinator.store().get("k", LONG).unwrap(), b"v");

    let listener = TcpListener::bind((HOST, 0)).unwrap();
    let store = Store::builder(listener.local_addr().unwrap()).tls_ca(&authority.file);
    thread::scope(|scope| {
        scope.spawn(|| accept(&listener, &authority.issue_until(HOST, 2001)).read(&mut [0]));
        fails(store.connect(), Unauthenticated, &["expired at 2001-01-01"]);
    });
}

#[test]
fn a_true_certificate_is_refused_from_one_who_lacks_its_key() {
    let authority = Authority::new();
    let stolen = Issued {
        cert: authority.issue(HOST).cert,
        key: authority.issue("other.test").key,
    };
    let listener = TcpListener::bind((HOST, 0)).unwrap();
    let store = Store::builder(listener.local_addr().unwrap()).tls_ca(&authority.file);
    thread::scope(|scope| {
        scope.spawn(|| accept(&listener, &stolen).read(&mut [0]));
        let refused = store.connect_timeout(ms(5000)).connect();
        fails(refused, Unauthenticated, &["not signed"]);
    });
}

#[test]
fn an_authoritys_own_certificate_is_refused_in_words() {
    let authority = Authority::new();
    let coordinator = serve(with_certificate(&authority.itself()));
    let refused = by_authority(&coordinator, &authority).connect();
    fails(refused, Unauthenticated, &["is an authority's own"]);
}

#[test]
fn a_coordinator_without_a_certificate_is_named_as_the_cause() {
    let authority = Authority::new();
    let refused = by_authority(&serve(with_token()), &authority).connect();
    fails(refused, Unauthenticated, &["none of its own", "--tls-cert"]);
    let run = format!("run -n 1 --tls-ca {} --tls-name a -- true", authority.file);
    has(&output(coordinator(&run), 2), &["needs a certificate"]);
}

#[test]
fn a_client_says_at_once_that_its_coordinator_came_back_without_tls() {
    let scratch = Scratch::new();
    let (token, state) = (scratch.file("token", TOKEN), scratch.path("state"));
    let serve = |port: u16, tls: &str| {
        // A directory would refuse a coordinator with less TLS than it had.
        let files = format!("--token-file {token} --state-dir {state}{tls}");
        // No other test binds this address, so the port stays free.
        listening(coordinator(&format!(
            "serve --store-only --bind 127.78.15.3:{port} {files} {tls}"
        )))
    };
    let (first, address) = serve(0, "--tls");
    let access = format!("--address {address} --token-file {token} --tls");
    let (mut relay, near) = listening(coordinator(&format!("relay --bind 127.0.0.1:0 {access}")));
    by_token(near).connect().unwrap().set("k", "v").unwrap();
    let mut lock = coordinator(&format!("lock {access} name -- sh -c"));
    lock.arg("echo held; exec sleep 60");
    let mut holder = Running::start(lock);
    holder.expect("held");
    drop(first);
    let _second = serve(address.port(), "--no-tls");
    for client in [&mut holder, &mut relay] {
        client.expect("this client uses TLS, and the coordinator does not");
    }
}

#[test]
fn a_relay_does_not_drop_the_demand_for_certificates() {
    let authority = Authority::new();
    let own = authority.issue(HOST);
    let coordinator = serve(with_certificate(&own).tls_ca(&authority.file));
    let showing = |store: StoreBuilder| store.tls_cert(&own.cert).tls_key(&own.key);
    let relay = || Relay::builder(showing(by_authority(&coordinator, &authority)));
    let client = |relay: &Relay| Store::builder(relay.address()).tls_ca(&authority.file);

    let lax = relay().bind("127.0.0.1:0").unwrap();
    fails(client(&lax).connect(), Unauthenticated, &["certificate"]);
    let strict = relay().tls_client_ca(&authority.file);
    let strict = strict.bind("127.0.0.1:0").unwrap();
    fails(client(&strict).connect(), Unauthenticated, &["certificate"]);
    showing(client(&strict))
        .connect()
        .unwrap()
        .set("k", "v")
        .unwrap();
}

#[test]
fn a_coordinator_with_an_authority_admits_only_its_clients() {
    let (servers, clients) = (Authority::new(), Authority::new());
    let coordinator = serve(with_certificate(&servers.issue(HOST)).tls_ca(&clients.file));
    let showing = |issued: Issued| {
        let store = by_authority(&coordinator, &servers);
        store.tls_cert(issued.cert).tls_key(issued.key).connect()
    };
    let bare = by_authority(&coordinator, &servers).connect();
    fails(
        bare,
        Unauthenticated,
        &["needs a certificate", "--tls-cert"],
    );
    fails(
        showing(servers.issue("a")),
        Unauthenticated,
        &["not signed"],
    );
    showing(clients.issue("a")).unwrap().set("k", "v").unwrap();
    assert_eq!(coordinator.store().get("k", LONG).unwrap(), b"v");
}

#[test]
fn renewed_files_are_picked_up_once_they_are_whole() {
    let authority = Authority::new();
    let (old, new) = (authority.issue("old.test"), authority.issue("new.test"));
    let coordinator = serve(with_certificate(&old));
    let connect = |name| {
        by_authority(&coordinator, &authority)
            .tls_name(name)
            .connect()
    };
    fs::copy(&new.cert, &old.cert).unwrap();
    for _ in 0..3 {
        thread::sleep(ms(150));
        connect("old.test").unwrap();
    }
    fs::copy(&new.key, &old.key).unwrap();
    eventually("the new one is shown", || connect("new.test").is_ok());
    fails(connect("old.test"), Unauthenticated, &["another name"]);
}

#[test]
fn the_first_clients_after_a_quiet_renewal_all_get_the_new_certificate() {
    let authority = Authority::new();
    let end = SystemTime::now() + ms(1500);
    let (old, new) = (authority.issue_ending(HOST, end), authority.issue(HOST));
    let coordinator = serve(with_certificate(&old));
    // As on a slow file system, this makes the files take longer to read than a handshake waits.
    let padding = "# a comment\n".repeat(150_000);
    fs::write(&old.cert, fs::read_to_string(&new.cert).unwrap() + &padding).unwrap();
    fs::copy(&new.key, &old.key).unwrap();
    eventually("the old one expires", || SystemTime::now() > end + ms(1000));
    let together = Barrier::new(8);
    parallel(8, |_| {
        together.wait();
        by_authority(&coordinator, &authority).connect().unwrap();
    });
}

#[test]
fn a_task_that_a_certificate_keeps_from_returning_says_so() {
    let authority = Authority::new();
    let (good, wrong) = (authority.issue(HOST), authority.issue("other.test"));
    let coordinator = serve(with_certificate(&good).heartbeat_timeout(ms(1500)));
    let proxy = Proxy::to(coordinator.address());
    let agent = Agent::builder(proxy.address, 0).tls_ca(&authority.file);
    let agent = agent.connect().unwrap();
    fs::copy(&wrong.cert, &good.cert).unwrap();
    fs::copy(&wrong.key, &good.key).unwrap();
    eventually("the wrong one is shown", || {
        by_authority(&coordinator, &authority).connect().is_err()
    });
    proxy.reset_all();
    let cause = agent.errors().recv_timeout(LONG).unwrap();
    has(cause.message(), &["another name", "other.test"]);
}

#[test]
fn a_record_that_trickles_in_is_progress() {
    let coordinator = serve(with_token().heartbeat_timeout(ms(2000)));
    let proxy = Proxy::to(coordinator.address());
    proxy.faults.longest_chunk.store(128, SeqCst);
    let store = by_token(proxy.address).connect().unwrap();
    // A record takes 1.3 s, and a call gives up on a connection that is silent for 1 s.
    proxy.faults.slowness.store(10_000, SeqCst);
    let value = vec![7; 16 << 10];
    store.set("k", &value).unwrap();
    let got = coordination_service::interruptible(|| false, || store.get("k", LONG));
    assert!(got.unwrap() == value);
    let bytes = proxy.faults.bytes.load(SeqCst) as usize;
    assert!(bytes < 3 * value.len(), "{bytes}: something was sent twice");
}

#[test]
fn the_pages_are_encrypted_only_with_a_certificate() {
    let authority = Authority::new();
    let builder = with_certificate(&authority.issue(HOST)).tls_ca(&authority.file);
    let coordinator = serve(builder.http("127.0.0.1:0"));
    let address = coordinator.http_address().unwrap();
    let (mut page, mut response) = (dial(address, &authority), Vec::new());
    let request = format!(
        "GET /status.json HTTP/1.1\r\n{}\r\n",
        as_viewer(&default_token())
    );
    page.write_all(request.as_bytes()).unwrap();
    // It ends without close_notify.
    let _ = page.read_to_end(&mut response);
    has(&String::from_utf8_lossy(&response), &["200 OK", "forming"]);
    has(
        &http(address, "GET /status.json", ""),
        &["400", "speaks HTTPS"],
    );

    let fresh = serve(with_token().http("127.0.0.1:0"));
    has(
        &http(fresh.http_address().unwrap(), "GET /healthz", ""),
        &["200 OK"],
    );

    let Issued { cert, key } = authority.issue(HOST);
    let flags = format!("--http 127.0.0.1:0 --tls-cert {cert} --tls-key {key}");
    let command = crate::support::process::coordinator(&format!(
        "serve --store-only --bind 127.0.0.1:0 {flags}"
    ));
    Running::start(command).expect("the status page is at https://");
}

#[test]
fn handshakes_are_bounded_and_a_storm_of_them_fails_no_task() {
    let timeouts = with_token().handshake_timeout(ms(2000));
    let coordinator = serve(timeouts.heartbeat_timeout(ms(1500)));
    let address = coordinator.address();
    let agent = Agent::builder(address, 0).token(TOKEN).tls(true);
    let agent = agent.connect().unwrap();
    let stalled = [(); 32].map(|()| Raw::send(address, &[0x16, 3, 1, 1, 0]));

    // A ClientHello of 60,000 bytes, in records of 4,096.
    let mut long = [&[1, 0, 0xea, 0x60][..], &[0; 9 * 4096 - 4]].concat();
    long = Vec::from_iter(
        long.chunks(4096)
            .flat_map(|part| [&[0x16, 3, 1, 0x10, 0], part].concat()),
    );
    let mut socket = TcpStream::connect(address).unwrap();
    let _ = socket.write_all(&long);
    has(&Raw(socket).until_closed(), &["longer than 32768"]);

    let began = std::time::Instant::now();
    parallel(32, |_| {
        while began.elapsed() < ms(2000) {
            let stranger = by_token(address).token(TOKEN.to_uppercase()).connect();
            fails(stranger, Unauthenticated, &["token"]);
            thread::sleep(ms(20));
        }
    });
    for one in stalled {
        has(&one.until_closed(), &["no handshake within 2s"]);
    }
    agent.shutdown().and_then(|()| coordinator.wait()).unwrap();
}

#[test]
fn run_hands_the_setting_to_its_tasks_and_its_users_commands() {
    // Without the list of runs, a command has only the variables.
    let script = format!(
        "export TMPDIR=/nonexistent; {BINARY} set k v && COORDINATOR_TLS=0 {BINARY} get k; echo ready >&2; exec sleep 60"
    );
    let mut run = coordinator("run -n 1 --tls -- sh -c");
    run.arg(script);
    let (mut run, address) = listening(run);
    assert!(run.expect("to look in").ends_with(" --tls"));
    run.expect("the coordinator uses TLS, and this client does not");
    run.expect("ready");
    has(
        &output(run.client(&format!("get k --address {address}")), 0),
        &["v"],
    );
}

#[test]
fn hosts_and_their_tasks_use_the_sites_certificates() {
    let authority = Authority::new();
    let Issued { cert, key } = authority.issue("job.test");
    let files = format!(
        "--tls-cert {cert} --tls-key {key} --tls-ca {}",
        authority.file
    );
    let host = |name: &str, options: &str| {
        let actor = actor_command("");
        let mut run = coordinator(&format!("run -n 1 {files} {options} --"));
        run.arg(actor.get_program()).args(actor.get_args());
        run.envs([
            ("COORDINATOR_HOST", name),
            ("ACTOR_SCRIPT", "barrier b; shutdown"),
        ]);
        run
    };
    has(&output(host("a", ""), 2), &["--tls-name"]);
    let unnamed = host("a", "--nodes 2 --bind 127.0.0.1:0");
    has(&output(unnamed, 2), &["--tls-name"]);
    let (first, address) = listening(host(
        "a",
        "--tls-name job.test --nodes 2 --bind 127.0.0.1:0",
    ));
    let second = host("b", &format!("--tls-name job.test --join {address}"));
    has(&output(second, 0), &["did shutdown"]);
    has(&first.finish(0), &["did shutdown"]);
}

#[test]
fn a_client_follows_to_a_standby_with_a_certificate_of_its_own() {
    let authority = Authority::new();
    let serve = |host: &str, port: u16, more: &str| {
        let (Issued { cert, key }, state) =
            (authority.issue(host), authority.scratch.path("state"));
        let files = format!("--tls-cert {cert} --tls-key {key} --state-dir {state}");
        coordinator(&format!(
            "serve --store-only --bind {host}:{port} {files} {more}"
        ))
    };
    // No other test binds these addresses, so the first one's port is free on the second.
    let (first, address) = listening(serve("127.78.15.1", 0, ""));
    let mut standby = Running::start(serve("127.78.15.2", address.port(), "--standby"));
    standby.expect("standing by");
    let both = format!("{address},127.78.15.2:{}", address.port());
    let store = Store::builder(both).tls_ca(&authority.file);
    let store = store.connect().unwrap();
    store.set("key", "kept").unwrap();
    drop(first);
    assert_eq!(store.get("key", LONG).unwrap(), b"kept");
}

#[test]
fn a_leader_hosts_its_coordinator_with_the_variables_settings() {
    let mut alone = actor_command("set k; shutdown");
    alone.envs([("COORDINATOR_TLS", " Yes"), ("COORDINATOR_TOKEN", TOKEN)]);
    has(&output(alone, 0), &["did shutdown"]);
    let mut without_token = actor_command("shutdown");
    without_token.envs([("COORDINATOR_TLS", "1"), ("COORDINATOR_NO_AUTH", "1")]);
    has(&output(without_token, 1), &["needs a token"]);
    let mut torn = actor_command("shutdown");
    torn.envs([("COORDINATOR_TLS", "0"), ("COORDINATOR_TLS_CA", "ca.pem")]);
    has(&output(torn, 1), &["COORDINATOR_TLS_CA turns it on"]);
}

#[test]
fn a_hosted_coordinator_keeps_the_files_that_it_was_given() {
    let leader = Agent::builder_from_env().unwrap().token(TOKEN).tls(true);
    let leader = leader.hosted_coordinator(|hosted| hosted.tls_ca("/no/authority"));
    fails(leader.connect(), InvalidArgument, &["/no/authority"]);
}

#[test]
fn run_and_its_tasks_read_the_variables_alike() {
    let mut run = coordinator(&format!("run -n 1 -- {BINARY} set k v"));
    run.envs([
        ("COORDINATOR_TLS", "\u{feff}Off\r\n"),
        ("COORDINATOR_TLS_CA", "\u{feff}"),
    ]);
    output(run, 0);
    let mut run = coordinator(&format!("run -n 1 --no-tls -- {BINARY} set k v"));
    run.env("COORDINATOR_TLS_CA", "/no/authority");
    output(run, 0);
}
