/*
 * Balances CartPole-v1 with an exported policy, which may be any that was trained on it.
 *
 *     rlzoo export examples/balance.py:Balance --env CartPole-v1 -o policy.c
 *     cc -I. examples/cartpole.c policy.c -lm -o cartpole && ./cartpole
 */
#include <math.h>
#include <stdio.h>

#include "policy.h"

enum { POSITION, SPEED, ANGLE, TURNING, EPISODES = 5, STEPS = 500 };

/* The equations of Barto, Sutton and Anderson (1983), with Gymnasium's constants. */
static void push(float *cart, float force) {
    const float gravity = 9.8f, pole = 0.1f, both = 1.1f, half_length = 0.5f, tick = 0.02f;
    const float sine = sinf(cart[ANGLE]), cosine = cosf(cart[ANGLE]);
    const float drive = (force + pole * half_length * cart[TURNING] * cart[TURNING] * sine) / both;
    const float turn = (gravity * sine - cosine * drive)
        / (half_length * (4.0f / 3 - pole * cosine * cosine / both));
    cart[POSITION] += tick * cart[SPEED];
    cart[SPEED] += tick * (drive - pole * half_length * turn * cosine / both);
    cart[ANGLE] += tick * cart[TURNING];
    cart[TURNING] += tick * turn;
}

int main(void) {
    static policy_state state;
    int falls = 0;
    for (int episode = 0; episode < EPISODES; ++episode) {
        float cart[POLICY_OBS_SIZE] = {[ANGLE] = 0.025f * (episode - 2)};
        int steps = 0;
        policy_reset(&state);
        while (steps < STEPS && fabsf(cart[POSITION]) <= 2.4f && fabsf(cart[ANGLE]) <= 0.20944f) {
            int64_t action;
            policy_step(&state, cart, &action);
            push(cart, action ? 10.0f : -10.0f);
            ++steps;
        }
        printf("episode %d: %d steps\n", episode + 1, steps);
        falls += steps < STEPS;
    }
    return falls > 0;
}
