"""The equations, against exact gradients and plain loops."""

import pytest
import torch as th

from sb3_sail import backward_td as td
from tests.mdp import MDP, relative_error

SEEDS = pytest.mark.parametrize("seed", range(3))


def randn(*shape, seed=0):
    return th.randn(*shape, generator=th.Generator().manual_seed(seed), dtype=th.float64)


def one_hot(mdp):
    return th.eye(mdp.n_states).double()


def few_features(mdp):
    """Three features for six states, orthonormal under the stationary distribution, spanning a constant."""
    root = mdp.stationary(mdp.logits).sqrt()[:, None]
    return th.linalg.qr(root * th.cat([th.ones(mdp.n_states, 1), randn(mdp.n_states, 2)], 1)).Q / root


def expected_problem(mdp, features):
    """Every step once, with its probability in the trace: a mean over these is an expectation."""
    steps, probability = mdp.every_step()
    after = features[steps.reached]
    return mdp.scores(steps), features[steps.state], after, len(after) * probability[:, None] * after


def least_squares(scores, before, after, traces, gamma=1.0):
    return td.fixed_point(td.minimum_norm_inverse(td.td_matrix(traces, before, after, gamma)), traces, scores)


def centred(mdp, values):
    return values - mdp.stationary(mdp.logits) @ values


@SEEDS
def test_claim_1_the_average_cost_is_zero(seed):
    mdp = MDP.random(seed)
    scores, before, after, traces = expected_problem(mdp, one_hot(mdp))
    probability = mdp.every_step()[1]
    assert scores.abs().mean() > 0.01
    assert (probability @ scores).abs().max() < 1e-14
    # So the update needs no estimate of it: the errors vanish on average, at the fixed point and anywhere else.
    for omega in (least_squares(scores, before, after, traces), randn(6, 18)):
        assert (probability @ td.td_errors(omega, scores, before, after, 1.0)).abs().max() < 1e-14


@SEEDS
@pytest.mark.parametrize("make_features", [one_hot, few_features])
def test_claim_2_both_solvers_reach_the_projected_fixed_point(seed, make_features):
    mdp = MDP.random(seed)
    features = make_features(mdp)

    # The fixed point, by iterating the projected Bellman operator of the time-reversed chain.
    d = mdp.stationary(mdp.logits)
    steps, probability = mdp.every_step()
    reversed_chain = (d[:, None] * mdp.chain(mdp.logits)).T / d[:, None]
    cost = th.zeros(6, 18).double().index_add(0, steps.reached, probability[:, None] * mdp.scores(steps)) / d[:, None]
    projection = features @ th.linalg.solve(features.T @ (d[:, None] * features), features.T * d)
    values = th.zeros_like(cost)
    for _ in range(500):
        values = projection @ (cost + reversed_chain @ values)
    values = centred(mdp, values)
    assert relative_error(centred(mdp, features @ least_squares(*expected_problem(mdp, features))), values) < 1e-10

    steps = mdp.sample(100_000)
    scores, before, after = mdp.scores(steps), features[steps.state], features[steps.reached]
    sizes = 30 / (300 + th.arange(len(scores)).double()) / features.square().sum(1).mean()
    omega = th.zeros(features.shape[1], 18).double()
    for rows in th.arange(len(scores)).split(100):
        td.td_sweep(omega, scores[rows], before[rows], after[rows], after[rows], sizes[rows], 1.0)
    assert relative_error(centred(mdp, features @ omega), values) < 0.1
    assert relative_error(centred(mdp, features @ least_squares(scores, before, after, after)), values) < 0.05


@SEEDS
def test_claim_3_the_fixed_point_is_determined_up_to_a_constant(seed):
    mdp = MDP.random(seed)
    scores, before, after, traces = expected_problem(mdp, one_hot(mdp))
    assert th.linalg.matrix_rank(td.td_matrix(traces, before, after, 1.0)) == mdp.n_states - 1
    omega = least_squares(scores, before, after, traces)
    for solution in (omega, omega + randn(1, 18)):
        assert (traces.T @ td.td_errors(solution, scores, before, after, 1.0)).abs().max() < 1e-10
    assert omega.sum(0).abs().max() < 1e-10, "the solution of least norm has no part along the constant"


@SEEDS
@pytest.mark.parametrize(("gamma", "tolerance"), [(1.0, 1e-10), (0.99, 1e-2), (0.9, 1e-1)])
def test_claim_4_the_centred_fixed_point_is_the_gradient(seed, gamma, tolerance):
    mdp = MDP.random(seed)
    omega = least_squares(*expected_problem(mdp, one_hot(mdp)), gamma)
    assert relative_error(centred(mdp, omega), mdp.log_distribution_gradient()) < tolerance


def test_a_score_paired_with_its_own_state_teaches_nothing():
    mdp = MDP.random(0)
    scores, before, after, traces = expected_problem(mdp, one_hot(mdp))
    misread = traces.sum(1, keepdim=True) * before
    assert least_squares(scores, after, before, misread).abs().max() < 1e-10


def test_a_sweep_is_the_appendix_update_one_step_at_a_time():
    scores, before, after, sizes = randn(40, 5), randn(40, 3, seed=1), randn(40, 3, seed=2), 0.1 / th.arange(1, 41)
    expected = randn(3, 5, seed=3)
    omega = expected.clone()
    for score, phi, phi_next, size in zip(scores, before, after, sizes, strict=True):
        expected += size * th.outer(phi_next, score + 0.9 * phi @ expected - phi_next @ expected)
    td.td_sweep(omega, scores, before, after, after, sizes.double(), 0.9)
    th.testing.assert_close(omega, expected)


@pytest.mark.parametrize("n_steps", [1, 2, 9, 10, 31])
def test_discounted_sums_match_a_loop(n_steps):
    values, decay = randn(n_steps, 3, 2), randn(n_steps, 3, seed=1).clamp(0, 1)
    expected = values.clone()
    for t in reversed(range(n_steps - 1)):
        expected[t] += decay[t, :, None] * expected[t + 1]
    th.testing.assert_close(td.discounted_sums(values, decay), expected)


def test_traces_absorb_at_a_terminal_state_and_stop_at_a_time_limit():
    after = th.tensor([1.0, 2.0, 4.0, 8.0]).view(4, 1, 1)
    terminal, done = th.tensor([[False, True, False, False], [False, True, False, True]])[..., None]
    traces = td.backward_traces(after, terminal, done, 0.5).flatten()
    th.testing.assert_close(traces, th.tensor([(1 + 2) / 2, 2, (4 + 4) / 1.5, 8]))


def test_lambda_returns_bootstrap_where_the_data_stop():
    gain, value_after = th.tensor([[1.0, 2.0, 3.0], [10.0, 20.0, 30.0]])[..., None, None]
    returns = td.lambda_returns(gain, value_after, th.tensor([[False], [True], [False]]), 0.5, 0.5).flatten()
    th.testing.assert_close(returns, th.tensor([1 + 0.5 * (0.5 * 10 + 0.5 * 12), 2 + 10, 3 + 15]))


@SEEDS
def test_weighted_scores_equal_the_read_out_of_a_stored_head(seed):
    scores, before, after, traces, queries = (
        randn(*shape, seed=10 * seed + i) for i, shape in enumerate([(200, 7), (200, 4), (200, 4), (200, 4), (3, 4)])
    )
    stored = th.linalg.solve(traces.T @ (after - 0.9 * before), traces.T @ scores)
    weights = td.score_weights(td.minimum_norm_inverse(td.td_matrix(traces, before, after, 0.9)), traces, queries)
    th.testing.assert_close(weights.T @ scores / 200, queries @ stored)


def test_the_baseline_removes_what_the_state_predicts_and_no_more():
    features, rest = randn(5000, 3), randn(5000, seed=1)
    assert relative_error(td.subtract_baseline(5 + features @ randn(3, seed=2) + rest, features), rest) < 0.06


def test_the_ridge_fades_as_data_grow_plentiful():
    assert td.ridge_for(th.eye(130), 2048) == td.MAX_RIDGE
    assert td.ridge_for(th.eye(6), 50_000) == td.MIN_RIDGE
