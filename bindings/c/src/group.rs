//! Groups, their barrier and their collectives.

use std::ffi::{c_char, c_void};

use coordination_service::{Group, Number, Reduction, Result, TaskId};

use crate::agent::{agent_of, coord_agent};
use crate::arguments::{array, bytes, invalid, output, rank, required, seconds, text, texts};
use crate::boundary::{attempt, contain, number_of};
use crate::error::coord_error;
use crate::values::{coord_bytes, coord_list};

/// Some tasks, this one among them, that meet in rounds. A rank or a root here is a place within the group.
///
/// A series of rounds is known by its name and its members, and each task's k-th call belongs to round k.
/// The first caller sets a round's deadline. A round that fails does so for all, and the group stays usable.
pub struct coord_group {
    inner: Group,
}

/// How an all-reduce combines numbers: COORD_SUM, COORD_MIN or COORD_MAX.
pub type coord_reduction = i32;

/// Adds in rank order. A sum of integers that overflows is COORD_OUT_OF_RANGE.
pub const COORD_SUM: coord_reduction = 0;
/// The least, or NaN if any is NaN.
pub const COORD_MIN: coord_reduction = 1;
/// The greatest, or NaN if any is NaN.
pub const COORD_MAX: coord_reduction = 2;

impl coord_group {
    fn boxed(inner: Group) -> Box<coord_group> {
        Box::new(coord_group { inner })
    }
}

fn group_of(group: Option<&coord_group>) -> Result<&Group> {
    Ok(&required(group, "group")?.inner)
}

/// Checks a round's arguments. If that fails, so does the round, or this task would skip its turn.
fn checked<T>(group: &Group, name: &str, check: impl FnOnce() -> Result<T>) -> Result<T> {
    check().inspect_err(|fault| group.fail_round(name, fault.message()))
}

fn reduction_of(reduction: coord_reduction) -> Result<Reduction> {
    match reduction {
        COORD_SUM => Ok(Reduction::Sum),
        COORD_MIN => Ok(Reduction::Min),
        COORD_MAX => Ok(Reduction::Max),
        _ => Err(invalid(
            "reduction",
            "is not COORD_SUM, COORD_MIN or COORD_MAX",
        )),
    }
}

unsafe fn all_reduce<T: Number>(
    group: Option<&coord_group>,
    name: *const c_char,
    values: *mut T,
    count: usize,
    reduction: coord_reduction,
    timeout: f64,
) -> Result<()> {
    let (group, name) = (group_of(group)?, unsafe { text(name, "name") }?);
    let (own, reduction, timeout) = checked(group, name, || {
        let own = unsafe { array(values, count, "values") }?;
        Ok((own, reduction_of(reduction)?, seconds(timeout, "timeout")?))
    })?;
    let combined = group.all_reduce(name, own, reduction, timeout)?;
    // The caller's count bounds the writes, whatever the coordinator has sent.
    for (index, value) in combined.into_iter().take(count).enumerate() {
        unsafe { values.add(index).write(value) };
    }
    Ok(())
}

/// Gives the group of every task.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_agent_world(
    agent: Option<&coord_agent>,
    group: *mut Option<Box<coord_group>>,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        let group = output(group, "group")?;
        *group = Some(coord_group::boxed(agent_of(agent)?.world()));
        Ok(())
    })
}

/// Gives the group of the tasks on this host.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_agent_host_group(
    agent: Option<&coord_agent>,
    group: *mut Option<Box<coord_group>>,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        let group = output(group, "group")?;
        *group = Some(coord_group::boxed(agent_of(agent)?.host_group()));
        Ok(())
    })
}

/// Gives the group of the tasks with these names, in task order. This task must be one of them.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_agent_group(
    agent: Option<&coord_agent>,
    tasks: *const *const c_char,
    count: usize,
    group: *mut Option<Box<coord_group>>,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        let group = output(group, "group")?;
        let names = texts(tasks, count, "tasks")?;
        let tasks: Result<Vec<TaskId>> = names.into_iter().map(str::parse).collect();
        *group = Some(coord_group::boxed(agent_of(agent)?.group(tasks?)?));
        Ok(())
    })
}

/// Waits until every live task has called this, and gives them all the same group. Its rounds fail with
/// COORD_INTERNAL as soon as a member dies or goes; then ask for a new one. It is for recoverable jobs.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_agent_live_group(
    agent: Option<&coord_agent>,
    timeout: f64,
    group: *mut Option<Box<coord_group>>,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        let group = output(group, "group")?;
        let timeout = seconds(timeout, "timeout")?;
        *group = Some(coord_group::boxed(agent_of(agent)?.live_group(timeout)?));
        Ok(())
    })
}

/// Frees a group. The other members do not notice.
#[unsafe(no_mangle)]
pub extern "C" fn coord_group_free(group: Option<Box<coord_group>>) {
    contain(|| drop(group));
}

/// This task's place within the group, from 0.
#[unsafe(no_mangle)]
pub extern "C" fn coord_group_rank(group: Option<&coord_group>) -> i32 {
    number_of(group, |group| group.inner.rank())
}

/// How many tasks the group has.
#[unsafe(no_mangle)]
pub extern "C" fn coord_group_size(group: Option<&coord_group>) -> i32 {
    number_of(group, |group| group.inner.size())
}

/// Waits until every member has called this as often as this task has, under this name.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_group_barrier(
    group: Option<&coord_group>,
    name: *const c_char,
    timeout: f64,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        let (group, name) = (group_of(group)?, text(name, "name")?);
        group.barrier(name, checked(group, name, || seconds(timeout, "timeout"))?)
    })
}

/// A barrier that also tells every member whether a task outside the group waits in `coord_agent_live_group`.
/// If so, all should ask for a new live group to let it in.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_group_has_newcomers(
    group: Option<&coord_group>,
    name: *const c_char,
    timeout: f64,
    result: *mut bool,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        let (group, name) = (group_of(group)?, text(name, "name")?);
        let (result, timeout) = checked(group, name, || {
            Ok((output(result, "result")?, seconds(timeout, "timeout")?))
        })?;
        *result = group.has_newcomers(name, timeout)?;
        Ok(())
    })
}

/// Gives the root's value to all. The others' `value` and `size` are ignored.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_group_broadcast(
    group: Option<&coord_group>,
    name: *const c_char,
    root: i32,
    value: *const c_void,
    size: usize,
    timeout: f64,
    result: *mut Option<Box<coord_bytes>>,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        let (group, name) = (group_of(group)?, text(name, "name")?);
        let (result, root, value, timeout) = checked(group, name, || {
            let (result, timeout) = (output(result, "result")?, seconds(timeout, "timeout")?);
            let root = rank(root, "root")?;
            let value = (group.rank() == root).then(|| bytes(value, size, "value"));
            Ok((result, root, value.transpose()?, timeout))
        })?;
        *result = Some(coord_bytes::boxed(
            group.broadcast(name, root, value, timeout)?,
        ));
        Ok(())
    })
}

/// Gives every member's value to the root, by rank. The others' `result` is set to NULL.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_group_gather(
    group: Option<&coord_group>,
    name: *const c_char,
    root: i32,
    value: *const c_void,
    size: usize,
    timeout: f64,
    result: *mut Option<Box<coord_list>>,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        let (group, name) = (group_of(group)?, text(name, "name")?);
        let (result, root, value, timeout) = checked(group, name, || {
            let (result, timeout) = (output(result, "result")?, seconds(timeout, "timeout")?);
            Ok((
                result,
                rank(root, "root")?,
                bytes(value, size, "value")?,
                timeout,
            ))
        })?;
        let gathered = group.gather(name, root, value, timeout)?;
        *result = gathered.as_ref().map(coord_list::boxed);
        Ok(())
    })
}

/// Gives each member its own of the root's values. The root passes one value and one size for each rank.
/// The others' `values`, `sizes` and `count` are ignored.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_group_scatter(
    group: Option<&coord_group>,
    name: *const c_char,
    root: i32,
    values: *const *const c_void,
    sizes: *const usize,
    count: usize,
    timeout: f64,
    result: *mut Option<Box<coord_bytes>>,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        let (group, name) = (group_of(group)?, text(name, "name")?);
        let (result, root, parts, timeout) = checked(group, name, || {
            let (result, timeout) = (output(result, "result")?, seconds(timeout, "timeout")?);
            let root = rank(root, "root")?;
            let mut parts = Vec::new();
            if group.rank() == root {
                let sizes = array(sizes, count, "sizes")?;
                for (index, value) in array(values, count, "values")?.iter().enumerate() {
                    parts.push(bytes(*value, sizes[index], &format!("values[{index}]"))?.to_vec());
                }
            }
            Ok((result, root, parts, timeout))
        })?;
        *result = Some(coord_bytes::boxed(group.scatter(
            name,
            root,
            Some(&parts),
            timeout,
        )?));
        Ok(())
    })
}

/// Gives every member's value to all, by rank. The values may differ in size.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_group_all_gather(
    group: Option<&coord_group>,
    name: *const c_char,
    value: *const c_void,
    size: usize,
    timeout: f64,
    result: *mut Option<Box<coord_list>>,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        let (group, name) = (group_of(group)?, text(name, "name")?);
        let (result, value, timeout) = checked(group, name, || {
            let (result, timeout) = (output(result, "result")?, seconds(timeout, "timeout")?);
            Ok((result, bytes(value, size, "value")?, timeout))
        })?;
        *result = Some(coord_list::boxed(&group.all_gather(name, value, timeout)?));
        Ok(())
    })
}

/// Combines the members' integers element by element, in place. After an error, `values` is unchanged.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_group_all_reduce_i64(
    group: Option<&coord_group>,
    name: *const c_char,
    values: *mut i64,
    count: usize,
    reduction: coord_reduction,
    timeout: f64,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe { all_reduce(group, name, values, count, reduction, timeout) })
}

/// The same for doubles. They are combined in rank order, so every run gives the same bits.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_group_all_reduce_f64(
    group: Option<&coord_group>,
    name: *const c_char,
    values: *mut f64,
    count: usize,
    reduction: coord_reduction,
    timeout: f64,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe { all_reduce(group, name, values, count, reduction, timeout) })
}
