# As many environments as a batched simulator has, and default arguments.
format_version: 1
seeds: [0]
common: {episodes: 1, eval_episodes: 50, steps: 2_000_000}

tasks:
  Pendulum: &pendulum {env: Pendulum-v1, demos: Pendulum-v1.npz, expert: -145.0, random: -1245.9}
  Pendulum-500k: {<<: *pendulum, steps: 500_000}
  Hopper: {env: Hopper-v5, demos: "bundled:hopper-fast", expert: 3654.4, random: 24.8}

algorithms:
  1024-envs: {n_envs: 1024}
  4096-envs: {n_envs: 4096}
