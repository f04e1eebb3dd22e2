//! Slurm's steps and node lists.

use super::launchers::{Launch, NamedHost, Site};
use super::vars::Vars;
use crate::error::{Result, error};
use crate::text::quoted;

/// Slurm numbers its batch, extern and interactive steps from the top of 32 bits.
const FIRST_SPECIAL_STEP: usize = 0xffff_fff0;
/// Every task may try this many nodes, in a step where rank 0 can be on any.
const MOST_NODES_TRIED: usize = 64;
/// A step with no more nodes than this is cheap to search, even with no sign that it must be.
const FEW_NODES: usize = 8;

pub fn read(vars: &Vars) -> Result<Option<Launch>> {
    let step = vars.number("SLURM_STEP_ID")?;
    if step.is_some_and(|step| step >= FIRST_SPECIAL_STEP) {
        return Ok(None);
    }
    let Some(marker) = vars.any_of(&["SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS"]) else {
        refuse_batch_script(vars)?;
        return Ok(None);
    };
    let rank = vars.required_number("SLURM_PROCID", marker)?;
    let size = vars.required_number("SLURM_STEP_NUM_TASKS", marker)?;
    if size == 1 && is_batch_script(vars, size)? {
        refuse_batch_script(vars)?;
    }
    if rank == 0 && size > 1 {
        if is_batch_script(vars, size)? {
            refuse_batch_script(vars)?;
            return Ok(Some(Launch {
                rank_variable: "SLURM_PROCID",
                size_variable: "SLURM_NTASKS",
                size: Some(1),
                ..Launch::default()
            }));
        }
        refuse_shell(vars, size)?;
    }
    Ok(Some(Launch {
        rank_variable: "SLURM_PROCID",
        size_variable: "SLURM_STEP_NUM_TASKS",
        rank,
        size: Some(size),
        local_rank: vars.number("SLURM_LOCALID")?,
        host_name: vars.get("SLURMD_NODENAME").map(str::to_owned),
        site: site(vars)?,
        run: vars
            .get("SLURM_JOB_ID")
            .map(|job| format!("slurm-{job}.{}", step.unwrap_or(0))),
        ..Launch::default()
    }))
}

/// Where rank 0 may be. That is the step's first node, unless the step has several parts or its
/// tasks were placed by hand. MASTER_ADDR serves where the nodes' names lead nowhere.
fn site(vars: &Vars) -> Result<Site> {
    const STEP: &str = "SLURM_STEP_NODELIST";
    let nodes = vars.parsed(STEP, |list| first_nodes(list, MOST_NODES_TRIED))?;
    let nodes = nodes.unwrap_or_default();
    if nodes.len() == 1 {
        return Ok(Site::Here);
    }
    let mut hosts = Vec::new();
    for name in [
        "SLURM_JOB_NODELIST_HET_GROUP_0",
        "SLURM_JOB_NODELIST_PACK_GROUP_0",
    ] {
        if let Ok(Some(first)) = vars.parsed(name, |list| first_nodes(list, 1))
            && nodes.contains(&first[0])
        {
            hosts.push(NamedHost::new(name, &first[0]));
        }
    }
    // A step of several parts inside a plain job shows only in how it numbers its nodes.
    let numbered = vars.number("SLURM_NODEID")?.and_then(|id| nodes.get(id));
    let is_out_of_order = numbered
        .zip(vars.get("SLURMD_NODENAME"))
        .is_some_and(|(listed, own)| listed != own);
    let tries_all = nodes.len() <= FEW_NODES
        || is_out_of_order
        || vars
            .any_of(&["SLURM_HET_SIZE", "SLURM_PACK_SIZE"])
            .is_some()
        || vars
            .get("SLURM_DISTRIBUTION")
            .is_some_and(|how| how.starts_with("arbitrary"));
    let mut nodes = nodes.iter().map(|node| NamedHost::new(STEP, node));
    hosts.extend(nodes.next());
    hosts.extend(NamedHost::of_master(vars));
    if tries_all {
        hosts.extend(nodes);
    }
    if hosts.is_empty() {
        return Ok(Site::Unknown);
    }
    Ok(Site::OneOf(hosts))
}

/// A script that was sent from inside a step inherits that step's variables.
fn is_batch_script(vars: &Vars, step_size: usize) -> Result<bool> {
    // The daemon above each task calls itself `slurmstepd: [JOB.STEP]`.
    for ancestor in (vars.ancestors)() {
        if let Some(title) = ancestor.words.first()
            && title.starts_with("slurmstepd: [")
        {
            return Ok(title.contains(".batch"));
        }
    }
    // A container can hide the daemon.
    let has_fewer_tasks = vars
        .number("SLURM_NTASKS")?
        .is_some_and(|tasks| tasks < step_size);
    let is_alone_on_the_only_node =
        vars.get("SLURM_GTIDS") == Some("0") && vars.get("SLURM_STEP_NUM_NODES") == Some("1");
    Ok(has_fewer_tasks || is_alone_on_the_only_node)
}

/// A batch script has a rank and a size, but would wait for tasks that nobody has started.
fn refuse_batch_script(vars: &Vars) -> Result<()> {
    if let Some(tasks @ 2..) = vars.number("SLURM_NTASKS")?
        && vars.get("SLURM_PROCID").is_some()
    {
        let step = match vars.get("SLURM_STEP_ID") {
            Some(_) => "left over from the step that sent the job",
            None => "not set",
        };
        return Err(error!(
            InvalidArgument,
            "SLURM_PROCID is set and SLURM_NTASKS is {tasks}, but SLURM_STEP_ID is {step}: this is \
             the batch script, which is one process. Start the program with srun, or set \
             COORDINATOR_TASK=0 and COORDINATOR_TASKS=1 to run it alone"
        ));
    }
    Ok(())
}

/// What is typed into a shell under `srun --pty` runs only on rank 0.
fn refuse_shell(vars: &Vars, size: usize) -> Result<()> {
    if vars.get("SLURM_PTY_PORT").is_none() {
        return Ok(());
    }
    // The variable also reaches whole steps: `srun --pty PROGRAM`, and any that the shell starts.
    if let Some(task) = vars.number("SLURM_TASK_PID")?
        && !has_shell_within(vars, task)
    {
        return Ok(());
    }
    Err(error!(
        InvalidArgument,
        "SLURM_STEP_NUM_TASKS is {size}, but SLURM_PTY_PORT is set: this is a shell under srun --pty, \
         which is one process. Start the program with srun --overlap, or set COORDINATOR_TASK=0 and \
         COORDINATOR_TASKS=1 to run it alone"
    ))
}

/// Whether the task's first process, or one between it and this one, is an interactive shell.
fn has_shell_within(vars: &Vars, task_pid: usize) -> bool {
    if task_pid == std::process::id() as usize {
        return false;
    }
    for ancestor in (vars.ancestors)() {
        if ancestor.is_interactive_shell() {
            return true;
        }
        if ancestor.pid as usize == task_pid {
            break;
        }
    }
    false
}

/// The first names of a list such as `r[1-2]n[01-04,07],login`: at least one, and at most `most`.
pub fn first_nodes(list: &str, most: usize) -> Result<Vec<String>> {
    let wrong = || error!(InvalidArgument, "{} is not a list of nodes", quoted(list));
    let mut nodes = Vec::new();
    // What the pattern stands for, as far as it has been read.
    let mut names = vec![String::new()];
    let mut rest = list;
    loop {
        let (text, tail) = rest.split_at(rest.find(['[', ']', ',']).unwrap_or(rest.len()));
        for name in &mut names {
            *name += text.trim();
        }
        if let Some(bracket) = tail.strip_prefix('[') {
            let (ranges, after) = bracket.split_once(']').ok_or_else(wrong)?;
            let numbers = first_numbers(ranges, most).ok_or_else(wrong)?;
            names = first_pairs(&names, &numbers, most);
            rest = after;
            continue;
        }
        names.retain(|name| !name.is_empty());
        nodes.append(&mut names);
        nodes.truncate(most);
        if nodes.is_empty() {
            return Err(wrong());
        }
        if tail.is_empty() {
            return Ok(nodes);
        }
        rest = tail.strip_prefix(',').ok_or_else(wrong)?;
        names.push(String::new());
    }
}

/// Each name with each number behind it.
fn first_pairs(names: &[String], numbers: &[String], most: usize) -> Vec<String> {
    let pairs = names
        .iter()
        .flat_map(|name| numbers.iter().map(move |number| format!("{name}{number}")));
    pairs.take(most).collect()
}

/// The first numbers of ranges such as `01-04,07`, with their leading zeros.
fn first_numbers(ranges: &str, most: usize) -> Option<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (low, high) = range.split_once('-').unwrap_or((range, range));
        let width = low.len();
        let (low, high) = (digits(low)?, digits(high)?);
        if low > high {
            return None;
        }
        for number in (low..=high).take(most - numbers.len()) {
            numbers.push(format!("{number:0width$}"));
        }
    }
    Some(numbers)
}

/// Unlike `parse` alone, this takes no sign, and no more zeros than a name could hold.
fn digits(text: &str) -> Option<u64> {
    if text.len() > 64 || !text.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    text.parse().ok()
}
