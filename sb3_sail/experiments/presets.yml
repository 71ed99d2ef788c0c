# Settings by task, then by algorithm. `default` applies first, then `atari` for any Atari game, then an entry
# named after the environment id, then the command line. Keys are those of TrainSettings.
default:
  sail:
    n_envs: 16
    steps: 250_000
  replay-sail:
    n_envs: 8
    steps: 100_000

atari:
  sail:
    policy: CnnPolicy
    n_envs: 16
    steps: 200_000
    algo_kwargs:
      pretrain_steps: 8000 # A CNN is far from its plateau at the default.
      n_epochs: 2
      batch_size: 128
      policy_kwargs: {features_extractor_class: "import:sb3_sail.cnn.SmallCNN"}
  replay-sail:
    policy: CnnPolicy
    algo_kwargs:
      buffer_size: 30_000
