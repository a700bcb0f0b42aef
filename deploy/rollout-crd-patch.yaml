# Lets a Rollout's containers have two names on one port, by making the list of
# ports atomic. Reinstalling the CRD undoes it. See docs/rollouts.md.
- op: replace
  path: /spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/template/properties/spec/properties/containers/items/properties/ports/x-kubernetes-list-type
  value: atomic
- op: remove
  path: /spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/template/properties/spec/properties/containers/items/properties/ports/x-kubernetes-list-map-keys
