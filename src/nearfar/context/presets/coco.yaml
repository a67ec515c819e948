# The settings of GMC's COCO experiments.
semantic: {}
rules:
  - {rule: person overlaps person, overlap: 0.73}
  - rule: surfboard under person
    topology: overlap
    overlap: 0.17
    search_height: {anchor: 0.2}
    search_width: {target: 1}
  - tie within person
  - rule: skateboard under person
    topology: overlap
    overlap: 0.1
    search_height: {anchor: 0.2}
    search_width: {target: 1}
  - rule: snowboard under person
    topology: overlap
    overlap: 0.16
    search_height: {anchor: 0.2}
    search_width: {target: 1}
  - {rule: zebra overlaps zebra, overlap: 0.83}
  - baseball glove within person
  - {rule: vase under potted plant, topology: overlap, overlap: 0.45}
  - {rule: dog overlaps frisbee, overlap: 0.85}
