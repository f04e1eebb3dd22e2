//! torchrun's rendezvous, as the flags of `run`: which host holds the coordinator, and where the others find it.

use std::collections::HashMap;
use std::net::UdpSocket;
use std::process;

use super::flags::{Flags, usage};
use crate::cli::commands::run::Translated;
use crate::cli::exit::Outcome;
use crate::cli::options::job::host_range;
use crate::cli::options::settings::DEFAULT_PORT;
use crate::environment::Vars;
use crate::sys::host_name;
use crate::transport::address::Address;

const STATIC_PORT: u16 = 29500;
const C10D_PORT: u16 = 29400;

/// Returns the words for `run`, and puts the rest into `translated`.
pub fn translate(flags: &Flags, translated: &mut Translated) -> Outcome<Vec<String>> {
    if flags.is_on("standalone") {
        return Ok(vec!["--standalone".to_owned()]);
    }
    let vars = Vars::of_this_process();
    let nodes = flags.get("nnodes").unwrap_or("1");
    let (least, most) =
        host_range(nodes).or_else(|fault| usage(format!("--nnodes is {nodes:?}: {fault}")))?;
    let backend = flags.get("rdzv-backend").unwrap_or("static").to_lowercase();
    let is_static = backend == "static";
    let endpoint = endpoint(flags, &backend)?;
    let node_rank = flags.number("node-rank")?.unwrap_or(0);
    if is_static && node_rank >= most {
        return usage(format!(
            "--node-rank is {node_rank}, but --nnodes is {nodes}"
        ));
    }

    let mut words = Vec::from_iter(flags.get("rdzv-id").map(|id| format!("--run-id={id}")));
    let has_own_hosts = flags.has_ours("--nodes") || flags.has_ours("--join");
    // A second host could find this one only at an endpoint that is not local.
    let is_alone = most == 1
        && (is_static
            || endpoint
                .as_ref()
                .is_none_or(|it| it.port == 0 || it.is_loopback()));
    if is_alone && !has_own_hosts {
        return Ok(words);
    }
    let settings = settings(flags)?;
    words.extend(timeouts(&settings));
    translated.has_default_settle =
        !settings.contains_key("last_call_timeout") && !flags.has_ours("--settle");
    if has_own_hosts {
        return Ok(words);
    }
    words.push(format!(
        "--nodes={}:{most}",
        if is_static { most } else { least }
    ));

    let launchers_rank = vars.launchers_rank();
    let endpoint = match endpoint {
        Some(endpoint) if endpoint.port == 0 => {
            return usage(
                "the rendezvous has port 0, where no other host could find it".to_owned(),
            );
        }
        Some(endpoint) => endpoint,
        // torchrun would have each host wait for the others on its own loopback.
        None if launchers_rank.is_some() => return Ok(words),
        None => Address::new(
            "127.0.0.1",
            flags
                .number("master-port")?
                .unwrap_or(if is_static { STATIC_PORT } else { C10D_PORT }),
        ),
    };
    let is_here = is_this_machine(&endpoint);
    let holds_coordinator = match settings.get("is_host") {
        Some(word) if !is_static => {
            ["1", "true", "t", "yes", "y"].contains(&word.to_lowercase().as_str())
        }
        None if !is_static => is_here,
        // A --node-rank that a batch script has expanded, or has left out, is 0 on every host.
        _ => node_rank == 0 && (is_here || launchers_rank.is_none_or(|rank| rank == 0)),
    };
    if holds_coordinator {
        words.push(format!("--bind=[::]:{}", endpoint.port));
        translated.endpoint = Some(endpoint.to_string());
        translated.may_share_endpoint = !is_static;
    } else {
        words.push(format!("--join={endpoint}"));
    }
    if is_static && (holds_coordinator || node_rank > 0) {
        translated.host_rank = Some(node_rank);
    }
    if is_here {
        translated.name_suffix = format!(
            "+{}",
            if is_static {
                node_rank
            } else {
                process::id() as usize
            }
        );
    }
    Ok(words)
}

/// `None` if no flag names a host.
fn endpoint(flags: &Flags, backend: &str) -> Outcome<Option<Address>> {
    let usual_port = match backend {
        "static" => flags.number("master-port")?.unwrap_or(STATIC_PORT),
        "c10d" => C10D_PORT,
        "coordinator" => DEFAULT_PORT,
        _ => {
            return usage(format!(
                "the rendezvous backend {backend:?} is a plug-in of torchrun's; use c10d, with one of the job's hosts as the endpoint"
            ));
        }
    };
    let master = flags.get("master-addr").filter(|_| backend == "static");
    let Some(text) = flags.get("rdzv-endpoint").or(master) else {
        return Ok(None);
    };
    let mut address = Address::parse(text)?;
    if !text.ends_with(&format!(":{}", address.port)) {
        address.port = usual_port;
    }
    Ok(Some(address))
}

fn is_this_machine(endpoint: &Address) -> bool {
    // A pod's own name may not resolve yet.
    let short = |name: &str| name.split('.').next().map(str::to_ascii_lowercase);
    let is_own = |address: &std::net::SocketAddr| UdpSocket::bind((address.ip(), 0)).is_ok();
    match endpoint.resolve() {
        Ok(addresses) => addresses.iter().any(is_own) || endpoint.host == host_name(),
        Err(_) => short(&endpoint.host) == short(&host_name()),
    }
}

/// Those of `--rdzv-conf`.
fn settings(flags: &Flags) -> Outcome<HashMap<&str, &str>> {
    let pairs = flags
        .get("rdzv-conf")
        .into_iter()
        .flat_map(|text| text.split(','));
    let parse = |pair| match str::split_once(pair, '=') {
        Some((key, value)) => Ok((key.trim(), value.trim())),
        None => usage(format!(
            "--rdzv-conf has {pair:?}; write it as KEY=VALUE,KEY=VALUE"
        )),
    };
    pairs
        .filter(|pair| !pair.trim().is_empty())
        .map(parse)
        .collect()
}

/// The defaults are torchrun's.
fn timeouts(settings: &HashMap<&str, &str>) -> Vec<String> {
    let join = settings.get("join_timeout").or(settings.get("timeout"));
    let mut words = vec![format!(
        "--settle={}",
        settings.get("last_call_timeout").unwrap_or(&"30")
    )];
    if join.is_some()
        || Vars::of_this_process()
            .get("COORDINATOR_CONNECT_TIMEOUT")
            .is_none()
    {
        words.push(format!("--connect-timeout={}", join.unwrap_or(&"900")));
    }
    let number = |key| {
        settings
            .get(key)
            .and_then(|value| value.parse::<u32>().ok())
    };
    if let Some(interval) = number("keep_alive_interval") {
        let attempts = number("keep_alive_max_attempt").unwrap_or(3);
        words.push(format!(
            "--heartbeat-timeout={}",
            interval.saturating_mul(attempts)
        ));
    }
    words
}
