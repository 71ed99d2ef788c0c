# Keys for recording, by environment name. `none` is the action while no key is held; without it the
# environment waits for the player. Atari games bring their own keys.
Acrobot: {left: 0, none: 1, right: 2}
CartPole: {left: 0, right: 1}
LunarLander: {none: 0, left: 1, up: 2, right: 3}
MountainCar: {left: 0, none: 1, right: 2}
MountainCarContinuous: {left: [-1], none: [0], right: [1]}
Pendulum: {left: [2], none: [0], right: [-2]}
CarRacing:
  none: [0, 0, 0]
  left: [-1, 0, 0]
  right: [1, 0, 0]
  up: [0, 1, 0]
  down: [0, 0, 0.8]
  up+left: [-1, 1, 0]
  up+right: [1, 1, 0]
