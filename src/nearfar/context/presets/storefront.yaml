# Doors, knobs and stairs: the settings of GMC's storefront experiments.
local:
  standard: sod
  enlarge: 0.15
semantic: {}
rules:
  - knob within door
  - rule: stair under door
    topology: overlap
    overlap: 0.2
    search_height: {anchor: 0.2, target: 1}
    search_width: {anchor: 1, target: 1}
  # Not in the paper's table: a stair that starts at the sill covers less than 20% of the door.
  - rule: stair under door
    search_height: {anchor: 0.2, target: 1}
    search_width: {anchor: 1, target: 1}
    boost: 3
