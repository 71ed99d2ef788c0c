format_version: 1
command: sb3-sail train --env Pendulum-v1 --demos shown.npz --steps 32 --n-envs 2 --normalize --eval-episodes 2 --set 'policy_kwargs.net_arch=[4]' --set 'head_kwargs.net_arch=[8]' --set pretrain_steps=20 --set n_steps=16 --set 'ratio_kwargs.net_arch=[4]' --no-progress --out run
started: '2027-01-02T16:52:37+00:00'
settings:
  task:
    env_id: Pendulum-v1
    env_kwargs: {}
    imports: []
    frame_stack: null
    wrappers: []
  demonstrations:
    locations:
    - shown.npz
    episodes: null
    max_bytes: 4294967296.0
    columns: {}
    states_only: false
    mask: null
    observation_keys: []
  algo: sail
  policy: MlpPolicy
  steps: 32
  n_envs: 2
  seed: 0
  algo_kwargs:
    policy_kwargs:
      net_arch:
      - 4
    head_kwargs:
      net_arch:
      - 8
    pretrain_steps: 20
    n_steps: 16
    ratio_kwargs:
      net_arch:
      - 4
  normalize: true
  eval_episodes: 2
  checkpoint_seconds: 60.0
  threads: null
  device: auto
  may_end_early: false
versions:
  python: 3.11.7
  torch: 2.13.0+cpu
  sb3-sail: 0.1.0
  stable-baselines3: 2.9.2
  gymnasium: 1.4.0
  numpy: 2.4.6
  mujoco: 4.2.0
  ale-py: 0.12.1
  box2d: 2.3.10
