"""The PPO scripts' own functions against values worked out by hand or a naive loop."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cleanpod import sebulba_ppo as ppo
from jax import lax
from numpy.testing import assert_allclose

import cleanpod_utils as utils
from cleanpod_utils import Obs
from harness import QUICK, call, first_state, latest, series, settled


def rollout_of(**fields):
    return ppo.Rollout(**dict.fromkeys(ppo.Rollout._fields) | {k: jnp.array(v) for k, v in fields.items()})


def on_learners(f, *shards):
    """`f` as each learner device runs it, on the rows of `shards`."""
    return jax.vmap(f, axis_name="learner")(*shards)


def test_gae_by_hand():
    """Step 1 is cut by a time limit and step 3 terminates: the deltas are 1, 4, 2 and 0."""
    rollout = rollout_of(
        reward=[1.0, 2, 3, 4],
        value=[1.0, 2, 3, 4],
        next_value=[2.0, 8, 4, 100],
        terminated=[False, False, False, True],
        truncated=[False, True, False, False],
    )
    assert_allclose(ppo.gae(rollout, 0.5, 0.5), [2, 4, 2, 0])


@pytest.mark.parametrize("seed", range(3))
def test_gae_equals_the_naive_sum(seed):
    rng = np.random.default_rng(seed)
    reward, value, next_value = rng.normal(size=(3, 12, 5))
    terminated, truncated = rng.random((2, 12, 5)) < 0.15
    expected = np.zeros((12, 5))
    for t, b in np.ndindex(12, 5):
        for k in range(t, 12):
            future = 0 if terminated[k, b] else 0.9 * next_value[k, b]
            expected[t, b] += (0.9 * 0.8) ** (k - t) * (reward[k, b] + future - value[k, b])
            if terminated[k, b] or truncated[k, b]:
                break
    flags = {"terminated": terminated, "truncated": truncated}
    rollout = rollout_of(reward=reward, value=value, next_value=next_value, **flags)
    assert_allclose(ppo.gae(rollout, 0.9, 0.8), expected, atol=1e-5)


@pytest.mark.parametrize(("clip_vloss", "value_loss"), [(True, (0.64 + 1) / 4), (False, (0 + 1) / 4)])
def test_ppo_loss_by_hand(clip_vloss, value_loss):
    """Both ratios are 2. The clip holds back the gain (1.2) and not the loss (-2)."""
    batch = ppo.Batch(
        obs=None,
        action=jnp.array([[0], [1]]),
        log_prob=jnp.log(jnp.array([0.25, 0.25])),
        value=jnp.zeros(2),
        advantage=jnp.array([1.0, -1.0]),
        target=jnp.array([1.0, 0.0]),
    )
    args = ppo.Args(clip_coef=0.2, ent_coef=0.1, vf_coef=0.5, clip_vloss=clip_vloss)
    loss, logged = ppo.ppo_loss(ppo.Categorical(jnp.zeros((2, 1, 2))), jnp.ones(2), batch, args)
    assert loss == pytest.approx(0.4 + 0.5 * value_loss - 0.1 * math.log(2))
    assert logged["losses/approx_kl"] == pytest.approx(1 - math.log(2))
    assert logged["losses/clipfrac"] == 1


def test_gaussian_by_hand():
    dist = ppo.Gaussian(jnp.array([[1.0, 0.0]]), jnp.log(jnp.array([2.0, 1.0])))
    action = dist.sample(jnp.array([[1.0, 0.0]]))
    assert_allclose(action, [[3, 0]])
    assert_allclose(dist.log_prob(action), [-0.5 - math.log(4 * math.pi)], rtol=1e-6)
    assert_allclose(dist.entropy(), 1 + math.log(4 * math.pi), rtol=1e-6)


def test_gumbel_noise_samples_by_the_probabilities():
    noise = np.random.default_rng(0).gumbel(size=(20_000, 3))
    actions = ppo.Categorical(jnp.log(jnp.array([[[0.1, 0.2, 0.7]]]))).sample(noise)
    assert_allclose(np.bincount(actions[:, 0]) / 20_000, [0.1, 0.2, 0.7], atol=0.01)


def test_moments_merge_over_batches_and_devices():
    x = np.random.default_rng(0).normal(1000, 2, (4, 10, 3)).astype(np.float32)
    merged = on_learners(lambda x: utils.merge_moments(*map(utils.batch_moments, (x[:3], x[3:]))), x)
    assert_allclose(merged.mean[0], x.mean((0, 1)), rtol=1e-6)
    assert_allclose(merged.var[0], x.var((0, 1)), rtol=1e-3)
    assert merged.total[0] == 40


def test_each_epoch_uses_each_step_once_and_alike_on_any_number_of_devices():
    args = ppo.Args(num_envs=4, num_steps=6, num_minibatches=3, update_epochs=2)
    one, two = (
        on_learners(lambda _: ppo.shuffle(jax.random.key(0), args, 24), jnp.arange(n)) for n in (1, 2)
    )
    epochs = one.reshape(2, 24).tolist()
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(24)) and epochs[0] != epochs[1]
    assert (np.hstack([two[0], two[1] + 12]) == one[0]).all()


def test_the_encoder_is_the_nature_cnn():
    images = np.random.default_rng(0).integers(0, 256, (2, 4, 84, 84), np.uint8)
    init = jax.jit(ppo.Encoder((), False).init_with_output)
    features, variables = init(jax.random.key(0), utils.prepare(Obs(image=images), None))
    x = images / np.float32(255)
    for layer, (size, stride, filters) in enumerate([(8, 4, 32), (4, 2, 64), (3, 1, 64)]):
        kernel = variables["params"][f"Conv_{layer}"]["kernel"]
        assert kernel.shape == (size, size, x.shape[1], filters)
        x = jax.nn.relu(lax.conv(x, kernel.transpose(3, 2, 0, 1), (stride, stride), "VALID"))
    expected = x.transpose(0, 2, 3, 1).reshape(2, 3136) @ variables["params"]["Dense_0"]["kernel"]
    assert_allclose(features, jax.nn.relu(expected), atol=1e-4)


@pytest.mark.parametrize(
    "obs", [Obs(np.ones((2, 3), "f")), Obs(image=np.full((2, 36, 36, 1), 200, np.uint8))]
)
def test_the_policy_has_a_forward_derivative(obs):
    """As TRPO and natural gradients need. It is the transpose of the backward one."""
    network = ppo.ActorCritic(3, True, True, (8,), False)
    params = jax.jit(network.init)(jax.random.key(0), obs)

    def log_prob(params):
        return network.apply(params, obs)[0].log_prob(jnp.zeros((2, 1))).sum()

    slope, gradient = jax.jit(lambda p: (jax.jvp(log_prob, (p,), (p,))[1], jax.grad(log_prob)(p)))(params)
    assert (
        float(slope) == pytest.approx(float(optax.tree.vdot(gradient, params)), rel=1e-3)
        and abs(slope) > 1e-4
    )


def test_orthogonal_gains():
    params = ppo.ActorCritic(3, True, False, (8,), False).init(jax.random.key(0), Obs(jnp.zeros((1, 8))))[
        "params"
    ]
    layers = [
        params["Encoder_0"]["Dense_0"],
        params["Encoder_1"]["Dense_0"],
        params["policy"],
        params["value"],
    ]
    for layer, gain in zip(layers, [math.sqrt(2), math.sqrt(2), 0.01, 1]):
        assert_allclose(np.linalg.svd(layer["kernel"], compute_uv=False), gain, rtol=1e-4)


@pytest.mark.parametrize("size", [(20, 42), (50, 84)])
def test_the_cnn_sees_the_last_row_and_column_of_any_image(size):
    images = np.zeros((2, 1, *size), np.uint8)
    images[1, 0, -1, -1] = 255
    features, _ = jax.jit(ppo.Encoder((), True).init_with_output)(
        jax.random.key(0), utils.prepare(Obs(image=images), None)
    )
    assert (features[0] != features[1]).any()


def test_a_rare_large_advantage_keeps_its_weight():
    """Two rollouts: one of +-1, and one of 0 and 20, whose own deviation would make it +-1 too."""

    def scale_both(rollouts):
        state = ppo.LearnerState(None, None, utils.no_moments(()), None, None)
        state, first = ppo.scale_advantages(state, rollouts[0], utils.batch_moments(rollouts[0]))
        return first, ppo.scale_advantages(state, rollouts[1], utils.batch_moments(rollouts[1]))[1]

    first, second = on_learners(scale_both, jnp.array([[[-1.0, 1], [0, 20]]]))
    share = 1 / 1.97
    deviation = math.sqrt((1 - share) * 1 + share * 100 + share * (1 - share) * 10**2)
    assert_allclose((first[0], second[0]), [[-1, 1], [-10 / deviation, 10 / deviation]], rtol=1e-5)


@pytest.mark.parametrize(("damp", "scaled"), [(True, [-10, 0.5]), (False, [-50, 0.5])])
def test_rewards_are_divided_by_the_returns_deviation(damp, scaled):
    returns = utils.Moments(1000, 4.0, 1, 1)
    assert_allclose(
        ppo.scale_rewards(ppo.Args(damp_outliers=damp), np.array([-100, 1]), returns), scaled, 1e-5
    )


@pytest.mark.parametrize("script", ["sebulba_ppo", "sebulba_ppo_rnn", "sebulba_ippo"])
def test_a_continuous_action_starts_with_the_deviation_that_is_asked_for(script):
    env_id = "toy_teams:Limbs" if script == "sebulba_ippo" else "Pendulum-v1"
    args, found = settled(script, f"--env-id {env_id} --init-std 0.2")
    params = first_state(script, args, found.spaces).policy.params
    assert_allclose(np.exp(params["params"]["log_std"]), 0.2, rtol=1e-4)


@pytest.mark.parametrize("script", [script for script in QUICK if "ppo" in script])
def test_target_kl_holds_the_policy_and_adam_back(script):
    flags = (
        f"{QUICK[script]} --learning-rate 0.003 --update-epochs 20 --total-timesteps 128 --eval-episodes 0"
    )
    call(script, f"{flags} --target-kl 1e-4 --run-dir run")
    [(_, kl)] = series("run", "losses/approx_kl")
    (count,) = (x for name, x in latest("run").arrays.items() if name.endswith("/count"))
    assert 1e-4 < kl < 5e-3 and 1 <= count < 20
