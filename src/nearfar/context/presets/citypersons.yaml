# People in streets: the settings of GMC's CityPersons+ experiments.
local:
  standard: sod
  enlarge: 0.10
semantic: {}
classes:
  pedestrian: [pedestrian, person, pedestrian on road, pedestrian on sidewalk]
  rider: [rider, rider with bicycle, rider with motorcycle]
  vehicle: [vehicle, car, bus, truck]
stuff: {road: 7, sidewalk: 8}  # Cityscapes' label ids
rules:
  - rule: bicycle under rider
    topology: overlap
    overlap: 0.48
    search_height: {anchor: 0.5}
    search_width: {target: 1}
    subset: reasonable
    links: one_to_one
  - rule: motorcycle under rider
    topology: overlap
    overlap: 0.5
    search_height: {anchor: 0.5}
    search_width: {target: 1}
    subset: reasonable
    links: one_to_one
  - {rule: vehicle under pedestrian, topology: overlap, overlap: 0.68, subset: heavy}
  - {rule: pedestrian overlaps pedestrian, overlap: 0.76, subset: heavy}
  - {rule: road under pedestrian, topology: overlap, overlap: 0.2, subset: reasonable}
  - {rule: sidewalk under pedestrian, topology: overlap, overlap: 0.13, subset: reasonable}
