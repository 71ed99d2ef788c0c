# The tasks on which every change to learning is decided. Run it from this folder: docs/results.md gives the command.
# A task with `expert` and `random` returns has one demonstration. The others are scored by their success rate.
format_version: 1
seeds: [0, 1, 2]
common: {steps: 100_000, eval_episodes: 100}

tasks:
  Hopper: &hopper
    {env: Hopper-v5, demos: "bundled:hopper-fast", eval_episodes: 20, expert: 3654.4, random: 24.8}
  Walker2d: &one
    {env: Walker2d-v5, demos: Walker2d-v5.npz, episodes: 1, steps: 150_000, eval_episodes: 20, expert: 4490.7, random: 2.2}
  HalfCheetah: {<<: *one, env: HalfCheetah-v5, demos: HalfCheetah-v5.npz, expert: 9479.3, random: -274.4}
  BipedalWalker: {<<: *one, env: BipedalWalker-v3, demos: BipedalWalker-v3.npz, steps: 100_000, expert: 303.5, random: -106.2}
  Pendulum: {<<: *one, env: Pendulum-v1, demos: Pendulum-v1.npz, eval_episodes: 50, expert: -145.0, random: -1245.9}
  LunarLander: &short
    {<<: *one, env: LunarLander-v3, demos: LunarLander-v3.npz, steps: 60_000, eval_episodes: 50, expert: 228.4, random: -226.9}
  MountainCar: {<<: *short, env: MountainCar-v0, demos: MountainCar-v0.npz, expert: -101.8, random: -200}
  Hopper-states: {<<: *hopper, states_only: true, steps: 150_000}
  Arm: {env: Arm-v0, import: arm, demos: Arm-v0.npz, steps: 60_000}
  Arm-clutter: {env: Arm-v0, import: [arm, clutter], wrapper: clutter.Clutter, demos: Arm-v0-clutter.npz}
  Quad: {env: Quad-v0, import: quad, demos: Quad-v0.npz, steps: 60_000}
  Rover: {env: Rover-v0, import: rover, demos: Rover-v0.npz}
  Crane: {env: Crane-v0, import: crane, demos: Crane-v0.npz, frame_stack: 4}
  PointMaze-tremor: {env: PointMaze_UMaze-v3, import: gymnasium_robotics, demos: PointMaze_UMaze-v3-human.npz, eval_episodes: 50}
  DoorKey:
    env: MiniGrid-DoorKey-6x6-v0
    import: minigrid
    wrapper: [minigrid.wrappers.ImgObsWrapper, gymnasium.wrappers.FlattenObservation]
    demos: MiniGrid-DoorKey-6x6-v0.npz
    steps: 40_000
    eval_episodes: 50
    # It reports no success. Its return is 0 for a failure, and near 1 for a quick success.
    expert: 0.97
    random: 0
  pick-place: {env: mw/pick-place-v3, import: meta_world, demos: pick-place.npz, eval_episodes: 40}

algorithms:
  SAIL: {}
  latest: {set: {keep_best: false}}
