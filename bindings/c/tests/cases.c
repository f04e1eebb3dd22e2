// The C library's tests. tests/system/c-library runs each case as the tasks of a job.

#define _POSIX_C_SOURCE 200809L
#include <coordination_service.h>
#include <math.h>
#include <netinet/in.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define LONG 30.0
#define EXPECT(condition) ((condition) ? (void)0 : give_up(__LINE__, #condition))
#define OK(call) expect_error(__LINE__, call, COORD_OK, "")
#define FAILS(call, code, words) expect_error(__LINE__, call, code, words)
#define INVALID(call, words) FAILS(call, COORD_INVALID_ARGUMENT, words)

static coord_agent *agent;
static coord_group *world;
static coord_store *store;
static int rank;

static void give_up(int line, const char *why) {
    fprintf(stderr, "line %d: %s\n", line, why);
    _exit(70);
}

static void expect_error(int line, coord_error *error, coord_code code, const char *words) {
    const char *text = error ? coord_error_describe(error) : "no error";
    if (coord_error_code(error) != code || !strstr(text, words)) {
        give_up(line, text);
    }
    coord_error_free(error);
}

static bool is(const coord_bytes *bytes, const char *text) {
    return bytes && coord_bytes_size(bytes) == strlen(text) && !strcmp(coord_bytes_data(bytes), text);
}

// Compares a value, and frees it.
static bool was(coord_bytes *bytes, const char *text) {
    bool same = is(bytes, text);
    coord_bytes_free(bytes);
    return same;
}

static void pause_ms(long ms) {
    nanosleep(&(struct timespec){ms / 1000, ms % 1000 * 1000000}, NULL);
}

static void take_handles(void) {
    OK(coord_agent_world(agent, &world));
    OK(coord_agent_store(agent, &store));
    rank = coord_agent_rank(agent);
}

static void join(void) {
    OK(coord_agent_connect_from_env(NULL, &agent));
    take_handles();
}

// The agent goes first, since handles may be freed in any order.
static void free_handles(void) {
    coord_agent_free(agent);
    coord_group_free(world);
    coord_store_free(store);
    // LeakSanitizer would not report what these still point to.
    agent = NULL;
    world = NULL;
    store = NULL;
}

static void finish(void) {
    OK(coord_agent_shutdown(agent));
    free_handles();
}

// Waits for the cluster to fail, and checks that the root cause blames worker:1.
static void expect_failure(coord_code code, const char *words) {
    coord_bytes *value;
    coord_error *error = coord_store_get(store, "never", LONG, &value);
    const coord_error *root = coord_error_root_cause(error);
    EXPECT(!value && root && root != error && coord_error_root_cause(root) == root);
    EXPECT(coord_error_code(root) == code && strstr(coord_error_message(root), words));
    EXPECT(!strcmp(coord_error_origin(error), "worker:1"));
    FAILS(coord_agent_check(agent), code, words);
    coord_error_free(error);
}

static void *count_to_100(void *unused) {
    for (int i = 0; i < 100; i++) {
        int64_t sum;
        OK(coord_store_increment(store, "n", 1, &sum));
    }
    return unused;
}

static void keys(void) {
    join();
    coord_bytes *value;
    OK(coord_store_set(store, "dir/binary", "a\0b", 3));
    OK(coord_store_get(store, "/dir//binary", INFINITY, &value));
    EXPECT(coord_bytes_size(value) == 3 && !memcmp(coord_bytes_data(value), "a\0b", 4));
    coord_bytes_free(value);
    OK(coord_store_insert(store, "dir/empty", NULL, 0));
    FAILS(coord_store_insert(store, "dir/empty", "x", 1), COORD_ALREADY_EXISTS, "dir/empty");
    OK(coord_store_try_get(store, "absent", &value));
    EXPECT(!value);
    const char *names[] = {"dir/empty", "absent"};
    OK(coord_store_wait_for(store, names, 1, 1e18));
    FAILS(coord_store_wait_for(store, names, 2, 0.01), COORD_DEADLINE_EXCEEDED, "key \"absent\" was");

    bool written;
    OK(coord_store_compare_and_set(store, "dir/empty", NULL, 0, "x", 1, &written));
    EXPECT(!written);
    OK(coord_store_compare_and_set(store, "dir/empty", "", 0, "y", 1, &written));
    EXPECT(written);

    coord_store *monitor, *scoped;
    coord_list *listed;
    OK(coord_store_connect_from_env(NULL, &monitor));
    OK(coord_store_scoped(monitor, "dir", &scoped));
    coord_store_free(monitor);
    OK(coord_store_try_get(scoped, "empty", &value));
    EXPECT(was(value, "y"));
    OK(coord_store_keys(scoped, "/", &listed));
    EXPECT(coord_list_size(listed) == 2 && is(coord_list_get(listed, 0), "binary"));
    EXPECT(is(coord_list_get(listed, 1), "empty") && !coord_list_get(listed, 2));
    coord_list_free(listed);
    OK(coord_store_push(scoped, "queue", "item", 4));
    coord_bytes *more;
    OK(coord_store_try_pop(store, "no queue", &more));
    EXPECT(!more);
    OK(coord_store_append(store, "appended", "a", 1));
    OK(coord_store_append(store, "appended", "b", 1));
    OK(coord_store_try_get(store, "appended", &more));
    EXPECT(coord_bytes_size(more) == 2);
    coord_bytes_free(more);
    OK(coord_store_pop(store, "dir/queue", LONG, &value));
    EXPECT(was(value, "item"));
    coord_item *item;
    OK(coord_store_push(store, "work", "shard", 5));
    OK(coord_store_reserve(store, "work", LONG, &item));
    coord_item_free(item);
    OK(coord_store_reserve(store, "work", LONG, &item));
    EXPECT(!strcmp(coord_bytes_data(coord_item_value(item)), "shard"));
    OK(coord_item_finish(item));
    OK(coord_store_try_reserve(store, "work", &item));
    EXPECT(!item);
    coord_lock *first, *second;
    double time_left;
    OK(coord_store_lock(scoped, "lock", LONG, &first));
    OK(coord_lock_check(first, &time_left));
    EXPECT(time_left > 0);
    FAILS(coord_store_lock(store, "dir/lock", 0, &second), COORD_DEADLINE_EXCEEDED, "held by");
    INVALID(coord_lock_check(second, &time_left), "lock");
    uint64_t fence = coord_lock_fence(first);
    coord_lock_free(first);
    OK(coord_store_lock(store, "dir/lock", 0, &second));
    EXPECT(coord_lock_fence(second) > fence);
    coord_lock_free(second);
    OK(coord_store_barrier(store, "ready", 1, LONG));
    FAILS(coord_store_barrier(store, "ready", 2, 0.01), COORD_DEADLINE_EXCEEDED, "1 of 2 waiting");
    uint64_t count;
    OK(coord_store_delete(store, "dir", &count));
    EXPECT(count == 2);

    pthread_t threads[4];
    for (int i = 0; i < 4; i++) {
        EXPECT(!pthread_create(&threads[i], NULL, count_to_100, NULL));
    }
    for (int i = 0; i < 4; i++) {
        EXPECT(!pthread_join(threads[i], NULL));
    }
    OK(coord_store_get(store, "n", 0, &value));
    EXPECT(was(value, "400"));
    coord_store_free(scoped);
    finish();
}

static void rounds(void) {
    join();
    const char *names[] = {"worker:0", "worker:1", "worker:2"};
    EXPECT(coord_agent_world_size(agent) == 3 && !strcmp(coord_agent_task(agent), names[rank]));
    EXPECT(coord_agent_local_rank(agent) == rank && coord_agent_generation(agent) == 1);
    EXPECT(!strcmp(coord_agent_local_ip(agent), "127.0.0.1"));
    OK(coord_agent_check(agent));
    OK(coord_agent_wait_at_barrier(agent, "once", LONG));
    FAILS(coord_agent_wait_at_barrier(agent, "once", LONG), COORD_FAILED_PRECONDITION, "already");

    const void *words[] = {"", "a", "bc"};
    const size_t sizes[] = {0, 1, 2};
    coord_bytes *value;
    coord_list *list;
    OK(coord_group_broadcast(world, "b", 2, rank == 2 ? "bc" : NULL, 2, LONG, &value));
    EXPECT(was(value, "bc"));
    INVALID(coord_group_broadcast(world, "b", 3, "", 0, LONG, &value), "root");
    OK(coord_group_scatter(world, "s", 1, rank == 1 ? words : NULL, sizes, 3, LONG, &value));
    EXPECT(was(value, words[rank]));
    OK(coord_group_gather(world, "g", 1, words[rank], sizes[rank], LONG, &list));
    EXPECT(rank == 1 ? is(coord_list_get(list, 2), "bc") : !list);
    coord_list_free(list);
    OK(coord_group_all_gather(world, "a", words[rank], sizes[rank], LONG, &list));
    EXPECT(coord_list_size(list) == 3);
    for (size_t i = 0; i < 3; i++) {
        EXPECT(is(coord_list_get(list, i), words[i]));
    }
    coord_list_free(list);

    int64_t integers[] = {rank, INT64_MAX};
    FAILS(coord_group_all_reduce_i64(world, "r", integers, 2, COORD_SUM, LONG), COORD_OUT_OF_RANGE, "");
    OK(coord_group_all_reduce_i64(world, "r", integers, 1, COORD_SUM, LONG));
    int64_t one = 1;
    INVALID(coord_group_all_reduce_i64(world, "turn", &one, 1, rank == 1 ? 3 : COORD_SUM, LONG), "`reduction`");
    OK(coord_group_all_reduce_i64(world, "turn", &one, 1, COORD_SUM, LONG));
    EXPECT(one == 3);
    EXPECT(integers[0] == 3 && integers[1] == INT64_MAX);
    double least = rank + 0.5, greatest = least;
    OK(coord_group_all_reduce_f64(world, "r", &least, 1, COORD_MIN, LONG));
    OK(coord_group_all_reduce_f64(world, "r", &greatest, 1, COORD_MAX, LONG));
    EXPECT(least == 0.5 && greatest == 2.5);

    coord_group *group;
    if (rank == 0) {
        INVALID(coord_agent_group(agent, names + 1, 2, &group), "not in the group");
        coord_error *late = coord_agent_wait_at_barrier(agent, "alone", 0.05);
        const coord_list *missing = coord_error_missing(late);
        EXPECT(coord_error_code(late) == COORD_DEADLINE_EXCEEDED && coord_list_size(missing) == 2);
        EXPECT(is(coord_list_get(missing, 0), "worker:1") && is(coord_list_get(missing, 1), "worker:2"));
        EXPECT(!coord_error_root_cause(late) && !coord_error_origin(late));
        coord_error_free(late);
    } else {
        OK(coord_agent_group(agent, names + 1, 2, &group));
        EXPECT(coord_group_size(group) == 2 && coord_group_rank(group) == rank - 1);
        OK(coord_group_barrier(group, "pair", LONG));
        coord_group_free(group);
    }
    OK(coord_agent_host_group(agent, &group));
    EXPECT(coord_group_size(group) == 3);
    coord_group_free(group);

    OK(coord_group_barrier(world, "parting", LONG));
    if (rank == 0) {
        OK(coord_agent_leave(agent));
        free_handles();
        return;
    }
    OK(coord_agent_live_group(agent, LONG, &group));
    EXPECT(coord_group_size(group) == 2);
    bool has_newcomers = true;
    OK(coord_group_has_newcomers(group, "look", LONG, &has_newcomers));
    EXPECT(!has_newcomers);
    FAILS(coord_agent_hand_over(agent), COORD_FAILED_PRECONDITION, "recoverable");
    coord_group_free(group);
    finish();
}

static void bad_arguments(void) {
    coord_options *options = coord_options_new();
    INVALID(coord_options_set_token(NULL, "x"), "`options` is NULL");
    INVALID(coord_options_set_run_id(options, NULL), "`run_id` is NULL");
    INVALID(coord_options_set_connect_timeout(options, NAN), "`timeout` is NaN");
    INVALID(coord_options_set_request_timeout(options, -INFINITY), "`timeout` is -inf");
    coord_options_free(options);
    INVALID(coord_agent_connect_from_env(NULL, NULL), "`agent` is NULL");
    INVALID(coord_agent_connect(NULL, "0", NULL, &agent), "`address` is NULL");
    INVALID(coord_agent_connect(getenv("COORDINATOR_ADDRESS"), "-1", NULL, &agent), "not a task");
    INVALID(coord_store_connect("", NULL, &store), "address");
    join();

    coord_bytes *value = (coord_bytes *)&value;
    INVALID(coord_store_get(NULL, "k", 1, &value), "`store` is NULL");
    EXPECT(!value);
    INVALID(coord_store_get(store, "k", -0.5, &value), "`timeout` is -0.5");
    INVALID(coord_store_set(store, NULL, "", 0), "`key` is NULL");
    INVALID(coord_store_set(store, "\xff", "", 0), "`key` is not UTF-8");
    INVALID(coord_store_set(store, "k", NULL, 1), "`value` is NULL");
    INVALID(coord_store_set(store, "k", "", (size_t)-1), "negative");
    INVALID(coord_store_increment(store, "k", 1, NULL), "`sum` is NULL");
    const char *names[] = {"k", NULL};
    INVALID(coord_store_wait_for(store, names, 2, 1), "`keys[1]` is NULL");
    OK(coord_store_try_get(store, "k", &value));
    EXPECT(!value);

    int64_t number = 1;
    coord_section *section;
    INVALID(coord_group_barrier(NULL, "b", 1), "`group` is NULL");
    INVALID(coord_group_broadcast(world, "b", -1, "", 0, 1, &value), "`root` is -1");
    INVALID(coord_group_scatter(world, "s", 0, NULL, NULL, 1, 1, &value), "`sizes` is NULL");
    INVALID(coord_group_all_reduce_i64(world, "r", &number, 1, 3, 1), "`reduction`");
    INVALID(coord_group_all_reduce_i64(world, "r", &number, SIZE_MAX / 8, COORD_SUM, 1), "impossible");
    INVALID(coord_agent_section(agent, "s", NAN, &section), "`limit` is NaN");
    INVALID(coord_agent_report_error(agent, COORD_OK, "fine"), "`code` is 0");
    INVALID(coord_agent_wait_before_failing(agent, NULL), "`why` is NULL");
    INVALID(coord_agent_on_failure(agent, NULL, NULL), "`callback` is NULL");
    INVALID(coord_agent_shutdown(NULL), "`agent` is NULL");

    EXPECT(coord_agent_rank(NULL) == -1 && coord_group_size(NULL) == -1 && !coord_agent_task(NULL));
    EXPECT(!coord_bytes_data(NULL) && !coord_list_get(NULL, 0) && !coord_error_root_cause(NULL));
    coord_agent_notify_preemption(NULL);
    coord_agent_free(NULL);
    coord_section_free(NULL);
    finish();
}

// Its coordinator has the token "secret" and the run id "run".
static void explicit_address(void) {
    const char *address = getenv("COORDINATOR_ADDRESS");
    coord_options *options = coord_options_new();
    OK(coord_options_set_connect_timeout(options, LONG));
    OK(coord_options_set_request_timeout(options, LONG));
    OK(coord_options_set_run_id(options, "run"));
    OK(coord_options_set_token(options, "wrong"));
    FAILS(coord_agent_connect(address, "0", options, &agent), COORD_UNAUTHENTICATED, "token");
    FAILS(coord_store_connect_from_env(options, &store), COORD_UNAUTHENTICATED, "token");
    OK(coord_options_set_token(options, "secret"));
    OK(coord_store_connect(address, options, &store));
    coord_store_free(store);
    OK(coord_agent_connect(address, "worker:0", options, &agent));
    coord_options_free(options);
    take_handles();
    finish();
}

// Its coordinator has TLS, with no certificate of its own.
static void tls(void) {
    coord_options *options = coord_options_new();
    OK(coord_options_set_tls(options, false));
    FAILS(coord_store_connect_from_env(options, &store), COORD_UNAUTHENTICATED, "COORDINATOR_TLS");
    OK(coord_options_set_tls(options, true));
    OK(coord_agent_connect_from_env(options, &agent));
    OK(coord_options_set_tls_name(options, "n01"));
    INVALID(coord_store_connect_from_env(options, &store), "without an authority");
    OK(coord_options_set_tls_ca(options, "/no/authority"));
    INVALID(coord_store_connect_from_env(options, &store), "/no/authority");
    OK(coord_options_set_tls_cert(options, "/no/certificate", "/no/key"));
    INVALID(coord_store_connect_from_env(options, &store), "/no/certificate");
    // The later call wins.
    OK(coord_options_set_tls(options, false));
    FAILS(coord_store_connect_from_env(options, &store), COORD_UNAUTHENTICATED, "COORDINATOR_TLS");
    OK(coord_options_set_tls_ca(options, "/no/authority"));
    INVALID(coord_store_connect_from_env(options, &store), "/no/authority");
    coord_options_free(options);
    take_handles();
    finish();
}

static void expect_event(const coord_watch *watch, const char *key, const char *value) {
    coord_event *event;
    OK(coord_watch_next(watch, LONG, &event));
    EXPECT(is(coord_event_key(event), key));
    EXPECT(value ? is(coord_event_value(event), value) : !coord_event_value(event));
    coord_event_free(event);
}

static void watches(void) {
    join();
    OK(coord_store_set(store, "dir/b", "2", 1));
    OK(coord_store_set(store, "dir/a", "", 0));
    coord_list *names, *values;
    OK(coord_store_list(store, "dir", &names, &values));
    EXPECT(coord_list_size(names) == 2 && coord_list_size(values) == 2);
    EXPECT(is(coord_list_get(names, 0), "dir/a") && is(coord_list_get(values, 0), ""));
    EXPECT(is(coord_list_get(names, 1), "dir/b") && is(coord_list_get(values, 1), "2"));
    coord_list_free(names);
    coord_list_free(values);
    INVALID(coord_store_list(store, "dir", NULL, &values), "`keys` is NULL");
    EXPECT(!values);
    INVALID(coord_store_list(store, "dir", &names, &names), "same place");

    coord_watch *watch;
    coord_event *event;
    uint64_t count;
    OK(coord_store_watch(store, "dir", &watch));
    expect_event(watch, "dir/a", "");
    expect_event(watch, "dir/b", "2");
    FAILS(coord_watch_next(watch, 0.05, &event), COORD_DEADLINE_EXCEEDED, "no change");
    OK(coord_store_set(store, "elsewhere", "", 0));
    OK(coord_store_delete(store, "dir/a", &count));
    OK(coord_store_set(store, "dir/c", "3", 1));
    expect_event(watch, "dir/a", NULL);
    expect_event(watch, "dir/c", "3");
    INVALID(coord_watch_next(NULL, 0, &event), "`watch` is NULL");
    INVALID(coord_watch_next(watch, NAN, &event), "`timeout` is NaN");
    EXPECT(!coord_event_key(NULL) && !coord_event_value(NULL));
    finish();
    coord_error *end = coord_watch_next(watch, LONG, &event);
    EXPECT(end && coord_error_code(end) != COORD_DEADLINE_EXCEEDED && !event);
    coord_error_free(end);
    FAILS(coord_watch_next(watch, LONG, &event), COORD_FAILED_PRECONDITION, "has ended");
    coord_watch_free(watch);
}

static void *raise_soon(void *cancel) {
    pause_ms(100);
    coord_cancel_raise(cancel);
    return NULL;
}

// The call would block for good, but another thread cancels it.
#define CANCELLED(call)                                             \
    do {                                                            \
        pthread_t thread;                                           \
        coord_cancel *cancel = coord_cancel_new();                  \
        coord_cancel_bind(cancel);                                  \
        EXPECT(!pthread_create(&thread, NULL, raise_soon, cancel)); \
        FAILS(call, COORD_CANCELLED, "");                           \
        EXPECT(!pthread_join(thread, NULL));                        \
        coord_cancel_free(cancel);                                  \
    } while (0)

static void *time_out(void *unused) {
    coord_bytes *value;
    FAILS(coord_store_get(store, "never", 0.2, &value), COORD_DEADLINE_EXCEEDED, "never");
    return unused;
}

static void cancels(void) {
    // This socket accepts calls and never answers, like a coordinator that is stopped.
    struct sockaddr_in place = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t size = sizeof place;
    int silent = socket(AF_INET, SOCK_STREAM, 0);
    EXPECT(!bind(silent, (struct sockaddr *)&place, size) && !listen(silent, 8));
    EXPECT(!getsockname(silent, (struct sockaddr *)&place, &size));
    char address[32];
    snprintf(address, sizeof address, "127.0.0.1:%d", ntohs(place.sin_port));
    CANCELLED(coord_store_connect(address, NULL, &store));
    CANCELLED(coord_agent_connect(address, "0", NULL, &agent));
    close(silent);
    coord_cancel_bind(NULL);

    join();
    coord_bytes *value;
    coord_watch *watch;
    coord_event *event;
    OK(coord_store_watch(store, "key", &watch));
    CANCELLED(coord_watch_next(watch, INFINITY, &event));
    CANCELLED(coord_store_pop(store, "queue", INFINITY, &value));
    // It stays raised, for this thread alone.
    FAILS(coord_store_get(store, "never", INFINITY, &value), COORD_CANCELLED, "");
    pthread_t other;
    EXPECT(!pthread_create(&other, NULL, time_out, NULL) && !pthread_join(other, NULL));
    coord_cancel_bind(NULL);

    OK(coord_store_push(store, "queue", "item", 4));
    OK(coord_store_pop(store, "queue", LONG, &value));
    EXPECT(was(value, "item"));
    OK(coord_store_set(store, "key", "v", 1));
    expect_event(watch, "key", "v");
    coord_watch_free(watch);
    coord_cancel_raise(NULL);
    finish();
}

// It counts 1 as it begins and 1 as it ends.
static void log_slowly(coord_log_level level, const char *message, void *steps) {
    EXPECT(level == COORD_LOG_ERROR && strstr(message, "reported: bad batch"));
    atomic_fetch_add((atomic_int *)steps, 1);
    pause_ms(200);
    atomic_fetch_add((atomic_int *)steps, 1);
}

// The script checks that the second failure, and not the first, is on standard error.
static void logs(void) {
    atomic_int steps = 0;
    INVALID(coord_set_log_callback(log_slowly, 0, NULL), "`level` is 0");
    OK(coord_set_log_callback(log_slowly, COORD_LOG_ERROR, &steps));
    join();
    OK(coord_agent_report_error(agent, COORD_DATA_LOSS, "bad batch"));
    for (int waited = 0; steps == 0; waited++) {
        EXPECT(waited < LONG * 1000);
        pause_ms(1);
    }
    OK(coord_set_log_callback(NULL, 0, NULL));
    EXPECT(steps == 2);
    free_handles();
    join();
    OK(coord_agent_report_error(agent, COORD_DATA_LOSS, "worse batch"));
    free_handles();
    EXPECT(steps == 2);
}

static void on_signal(int number) {
    (void)number;
    coord_agent_notify_preemption(agent);
}

static void preemption(void) {
    join();
    signal(SIGUSR1, on_signal);
    int64_t step = 0;
    for (bool reached = false; !reached; step++) {
        EXPECT(step < 10000);
        coord_section *section;
        OK(coord_agent_section(agent, "step", LONG, &section));
        if (rank == 1 && step == 3) {
            raise(SIGUSR1);
        }
        pause_ms(3);
        coord_section_free(section);
        OK(coord_agent_reached_sync_point(agent, (uint64_t)step, &reached));
    }
    int64_t last = step;
    OK(coord_group_all_reduce_i64(world, "last", &last, 1, COORD_MAX, LONG));
    EXPECT(last == step);
    finish();
}

static void forks(void) {
    join();
    OK(coord_store_set(store, "parent", "1", 1));
    pid_t child = fork();
    if (child == 0) {
        FAILS(coord_store_set(store, "k", "", 0), COORD_FAILED_PRECONDITION, "fork");
        FAILS(coord_group_barrier(world, "b", LONG), COORD_FAILED_PRECONDITION, "fork");
        FAILS(coord_agent_shutdown(agent), COORD_FAILED_PRECONDITION, "fork");
        free_handles();
        OK(coord_store_connect_from_env(NULL, &store));
        OK(coord_store_set(store, "child", "2", 1));
        coord_store_free(store);
        exit(0);
    }
    int status;
    EXPECT(waitpid(child, &status, 0) == child && status == 0);
    coord_bytes *value;
    OK(coord_store_get(store, "child", LONG, &value));
    EXPECT(was(value, "2"));
    finish();
}

static void note_slowly(const coord_error *root_cause, void *calls) {
    FAILS(coord_agent_check(agent), coord_error_code(root_cause), "worker:1");
    pause_ms(200);
    atomic_fetch_add((atomic_int *)calls, 1);
}

// The victim leaves a child behind. The heartbeat timeout is longer than the survivor waits.
static void killed(void) {
    join();
    atomic_int calls = 0;
    OK(coord_agent_on_failure(agent, note_slowly, &calls));
    FAILS(coord_agent_on_failure(agent, note_slowly, &calls), COORD_FAILED_PRECONDITION, "already");
    OK(coord_group_barrier(world, "ready", LONG));
    if (rank == 1) {
        if (fork() == 0) {
            // It lives until the script closes its input, and allocates nothing.
            _exit((int)read(STDIN_FILENO, &(char){0}, 1));
        }
        raise(SIGKILL);
    }
    expect_failure(COORD_UNAVAILABLE, "closed its connection");
    free_handles();
    EXPECT(calls == 1);
}

static void exits_early(void) {
    join();
    if (rank == 1) {
        coord_bytes *value;
        OK(coord_store_get(store, "joined", LONG, &value));
        coord_bytes_free(value);
        return;
    }
    OK(coord_store_set(store, "joined", "", 0));
    expect_failure(COORD_UNAVAILABLE, "closed its connection");
    free_handles();
}

// The failure is logged to a pipe that nobody reads, while SIGPIPE has its default action.
static void reports(void) {
    int ends[2];
    int log = dup(STDERR_FILENO);
    signal(SIGPIPE, SIG_DFL);
    EXPECT(!pipe(ends) && !close(ends[0]) && dup2(ends[1], STDERR_FILENO) >= 0);
    join();
    if (rank == 1) {
        coord_bytes *value;
        OK(coord_store_get(store, "joined", LONG, &value));
        coord_bytes_free(value);
        OK(coord_agent_set_closing(agent, true));
        OK(coord_agent_wait_before_failing(agent, "bad batch"));
        OK(coord_agent_report_error(agent, COORD_DATA_LOSS, "bad\nbatch"));
    } else {
        OK(coord_store_set(store, "joined", "", 0));
        expect_failure(COORD_DATA_LOSS, "batch");
    }
    FAILS(coord_agent_shutdown(agent), COORD_FAILED_PRECONDITION, "bad\\nbatch");
    free_handles();
    EXPECT(dup2(log, STDERR_FILENO) >= 0);
}

static void hangs(void) {
    join();
    coord_section *section = NULL;
    if (rank == 1) {
        OK(coord_agent_section(agent, "loading", 0.1, &section));
    }
    expect_failure(COORD_DEADLINE_EXCEEDED, "loading");
    free_handles();
    coord_section_free(section);
}

// The others give up on a collective that worker:1 has not entered.
static void is_late(void) {
    join();
    coord_tracker *tracker;
    OK(coord_agent_track(agent, "world", &tracker));
    INVALID(coord_tracker_enter(tracker, NULL), "`operation` is NULL");
    if (rank != 1) {
        OK(coord_tracker_enter(tracker, "gather"));
        OK(coord_tracker_unfinished(tracker, 1, "gather"));
    }
    if (rank == 0) {
        pause_ms(4000);
        OK(coord_agent_report_error(agent, COORD_UNKNOWN, "collective operation timeout"));
    }
    expect_failure(COORD_DEADLINE_EXCEEDED, "has not entered gather 1");
    free_handles();
    coord_tracker_free(tracker);
}

int main(int count, char **arguments) {
    const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {
        {"keys", keys},
        {"rounds", rounds},
        {"bad-arguments", bad_arguments},
        {"explicit-address", explicit_address},
        {"tls", tls},
        {"watches", watches},
        {"cancels", cancels},
        {"logs", logs},
        {"preemption", preemption},
        {"forks", forks},
        {"killed", killed},
        {"exits-early", exits_early},
        {"reports", reports},
        {"hangs", hangs},
        {"is-late", is_late},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        if (count == 2 && !strcmp(arguments[1], cases[i].name)) {
            cases[i].run();
            return 0;
        }
    }
    give_up(__LINE__, "no such case");
}
