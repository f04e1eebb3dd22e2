/* A frozen copy of the program in 0.2.0's C manual. */
#include <coordination_service.h>
#include <stdio.h>
#include <stdlib.h>

static void check(coord_error *error) {
    if (error) {
        fprintf(stderr, "%s\n", coord_error_describe(error));
        exit(1);
    }
}

int main(void) {
    coord_agent *agent;
    coord_group *world;
    check(coord_agent_connect_from_env(NULL, &agent));
    check(coord_agent_world(agent, &world));

    int64_t samples = 1000;
    check(coord_group_all_reduce_i64(world, "samples", &samples, 1, COORD_SUM, 60));
    printf("%s: %lld samples in all\n", coord_agent_task(agent), (long long)samples);

    check(coord_agent_shutdown(agent));
    coord_group_free(world);
    coord_agent_free(agent);
}
