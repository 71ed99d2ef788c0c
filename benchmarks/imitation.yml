# One demonstration a task, and default arguments. docs/results.md says where the demonstrations come from.
format_version: 1
seeds: [0, 1, 2]
common: {episodes: 1, eval_episodes: 50}

tasks:
  Hopper: &hopper {env: Hopper-v5, demos: "bundled:hopper-fast", expert: 3654.4, random: 24.8}
  Walker2d: {env: Walker2d-v5, demos: Walker2d-v5.npz, expert: 4490.7, random: 2.2}
  HalfCheetah: {env: HalfCheetah-v5, demos: HalfCheetah-v5.npz, expert: 9479.3, random: -274.4}
  BipedalWalker: {env: BipedalWalker-v3, demos: BipedalWalker-v3.npz, expert: 303.5, random: -106.2}
  Hopper-states: {<<: *hopper, states_only: true}
  Hopper-cs285: {env: Hopper-v5, demos: Hopper-v5-cs285.npz, expert: 3717.5, random: 24.8}
  Ant-cs285:
    env: Ant-v5
    env_arg: {include_cfrc_ext_in_observation: false}
    demos: Ant-v5-cs285.npz
    expert: 4681.9
    random: -54.1
  Humanoid: &humanoid
    {env: Humanoid-v5, demos: Humanoid-v5.npz, steps: 500_000, expert: 5927.2, random: 99.6}
  Humanoid-3: {<<: *humanoid, episodes: 3, steps: 100_000}
  LunarLander: {env: LunarLander-v3, demos: LunarLander-v3.npz, expert: 228.4, random: -226.9}
  CartPole: &cartpole {env: CartPole-v1, demos: CartPole-v1.npz, expert: 500, random: 22.9}
  CartPole-states: {<<: *cartpole, states_only: true}
  Acrobot: {env: Acrobot-v1, demos: Acrobot-v1.npz, expert: -69.8, random: -486.5}
  MountainCar: {env: MountainCar-v0, demos: MountainCar-v0.npz, expert: -101.8, random: -200}
  Pendulum: {env: Pendulum-v1, demos: Pendulum-v1.npz, expert: -145.0, random: -1245.9}

algorithms:
  SAIL: {}
  ReplaySAIL: {algo: replay-sail}
  linear-head: {set: {head: linear}}
  one-env: {n_envs: 1}
  no-state-term: {set: {state_coef: 0}}
  long-cloning: {steps: 0, set: {pretrain_steps: 20_000}}
