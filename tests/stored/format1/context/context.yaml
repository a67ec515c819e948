# A context fitted on 100 labelled pictures. Edit, remove or add rules as you like.
# Support is how many labelled targets met a rule, and what share of all targets and anchors did.
format: 1
scores: rescorer
rules:
- rule: handle within door
  overlap: 0.8
  size: [0.071, 0.11]
  support: {pairs: 100, targets: 1.0, anchors: 1.0}
# A new fit replaces this file only while it is unchanged: 59096a89
