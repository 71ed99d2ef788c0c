# A new goal in each episode, and default arguments. The score is the success rate.
# Run it from this folder, which has the modules `arm` and `meta_world`. docs/results.md gives the command.
format_version: 1
seeds: [0, 1, 2]
common: {steps: 100_000, eval_episodes: 100}

tasks:
  Gantry: {env: Gantry-v0, import: sb3_sail.envs.gantry, demos: Gantry-v0.npz}
  Arm: {env: Arm-v0, import: arm, demos: Arm-v0.npz}
  PointMaze: &maze {env: PointMaze_UMaze-v3, import: gymnasium_robotics, demos: PointMaze_UMaze-v3.npz}
  PointMaze-tremor: {<<: *maze, demos: PointMaze_UMaze-v3-human.npz}
  DoorKey:
    env: MiniGrid-DoorKey-6x6-v0
    import: minigrid
    wrapper: [minigrid.wrappers.ImgObsWrapper, gymnasium.wrappers.FlattenObservation]
    demos: MiniGrid-DoorKey-6x6-v0.npz
    # It reports no success. Its return is 0 for a failure, and near 1 for a quick success.
    expert: 0.97
    random: 0
  pick-place: &world {env: mw/pick-place-v3, import: meta_world, demos: pick-place.npz, steps: 200_000}
  push: {<<: *world, env: mw/push-v3, demos: push.npz}
  hammer: {<<: *world, env: mw/hammer-v3, demos: hammer.npz}
  door-open: {<<: *world, env: mw/door-open-v3, demos: door-open.npz}

algorithms:
  SAIL: {}
  ReplaySAIL: {algo: replay-sail}
  with-reward: {set: {reward_coef: 1}}
