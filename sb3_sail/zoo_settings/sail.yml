# RL Zoo's settings for SAIL. Zoo passes the keys that it does not know, such as `demonstrations`, to the class.
default: &default
  policy: MlpPolicy
  n_envs: 16
  n_timesteps: 250_000

Hopper-v5:
  <<: *default
  demonstrations: bundled:hopper

atari:
  <<: *default
  policy: CnnPolicy
  env_kwargs: {frameskip: 1}
  env_wrapper: sb3_sail.envs.atari.wrap_atari
  frame_stack: 4
