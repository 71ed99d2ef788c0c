# RL Zoo's settings for ReplaySAIL. Zoo passes the keys it does not know, such as `demonstrations`, to the class.
default: &default
  policy: MlpPolicy
  n_envs: 8
  n_timesteps: 100_000

Hopper-v5:
  <<: *default
  demonstrations: bundled:hopper

atari:
  <<: *default
  policy: CnnPolicy
  env_kwargs: {frameskip: 1}
  env_wrapper: sb3_sail.envs.atari.wrap_atari
  frame_stack: 4
  buffer_size: 30_000
