# Settings by task, then by algorithm. `default` applies first, then one entry for any Atari game, then an entry
# named after the environment id, then the command line. Keys are those of TrainSettings.
default:
  sail:
    n_envs: 16
    steps: 250_000
  replay-sail:
    n_envs: 8
    steps: 100_000

atari-sprites:
  sail:
    policy: CnnPolicy
    steps: 600_000
    algo_kwargs:
      pretrain_steps: 3000
      action_coef: 0.05
      n_epochs: 4
      policy_kwargs: {features_extractor_class: "import:sb3_sail.sprites.SpriteFeatures"}

# In its place, where there is no frame stack or nothing to clone, or the flags ask for a learned CNN.
atari:
  sail:
    policy: CnnPolicy
    n_envs: 16
    steps: 500_000
    algo_kwargs:
      pretrain_steps: 8000 # A CNN is far from its plateau at the default.
      ratio_input: motion
      freeze_convolutions: true
      learning_rate: "linear:3e-4"
      anchor_decay: 0 # The clone is far from good, and must be free to change.
      action_coef: 1.0 # At the default, the policy forgets demonstrated games that it could replay.
      n_epochs: 4
      policy_kwargs: {features_extractor_class: "import:sb3_sail.cnn.SmallCNN"}
  replay-sail:
    policy: CnnPolicy
    algo_kwargs:
      buffer_size: 30_000
