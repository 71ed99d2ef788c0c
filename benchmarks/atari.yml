# The Atari preset against cloning. docs/results.md says where the demonstrations come from.
format_version: 1
seeds: [1, 2]
common: {threads: 1}

tasks:
  Pong-20: {env: PongNoFrameskip-v4, demos: PongNoFrameskip-v4.npz, expert: 17.8, random: -20.3}
  Pong-2: {env: PongNoFrameskip-v4, demos: PongNoFrameskip-v4.npz, episodes: 2, expert: 17.8, random: -20.3}
  Breakout:
    {env: BreakoutNoFrameskip-v4, demos: BreakoutNoFrameskip-v4.npz, eval_episodes: 20, expert: 147.3, random: 1.9}

algorithms:
  SAIL: {}
  no-state-term: {set: {state_coef: 0}}
  # Too few for the ball tracker, so this has the features that other games get.
  three-frames: {frame_stack: 3}
  # SAIL's own start is a third clone, at the preset's action_coef.
  cloning: {steps: 0, set: {action_coef: 0.3}}
  long-cloning: {steps: 0, set: {action_coef: 0.3, pretrain_steps: 20_000}}
