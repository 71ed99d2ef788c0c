# The Atari presets, with sticky actions. docs/results.md says where the demonstrations come from.
format_version: 1
seeds: [1, 2]
common: {eval_episodes: 30}

tasks:
  Pong: {env: ALE/Pong-v5, demos: Pong-v5.npz, expert: 7.8, random: -20.2}
  Breakout: {env: ALE/Breakout-v5, demos: Breakout-v5.npz, expert: 92.0, random: 0.7}
  SpaceInvaders: {env: ALE/SpaceInvaders-v5, demos: SpaceInvaders-v5.npz, expert: 403.0, random: 163.0}
  Riverraid: {env: ALE/Riverraid-v5, demos: Riverraid-v5.npz, expert: 2822, random: 1487}

algorithms:
  SAIL: {}
  no-state-term: {set: {state_coef: 0}}
  no-tracker: {set: {ratio_input: motion}}
