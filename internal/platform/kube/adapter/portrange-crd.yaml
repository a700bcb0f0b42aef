# berth-kube installs this. The keys of spec are those of api.Range, which a test checks.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: portranges.berth.dev
spec:
  group: berth.dev
  scope: Cluster
  names: {kind: PortRange, listKind: PortRangeList, plural: portranges, singular: portrange}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Ports, type: string, jsonPath: .status.applied.ports, description: The numbers that are in force}
        - {name: Open to, type: string, jsonPath: .status.openTo}
        - {name: Used, type: integer, jsonPath: .status.usage.used}
        - {name: Free, type: integer, jsonPath: .status.usage.free}
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
        - {name: Reason, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].reason'}
        - {name: Enforced, type: string, jsonPath: '.status.conditions[?(@.type=="Enforced")].status'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Message, type: string, priority: 1, jsonPath: '.status.conditions[?(@.type=="Ready")].message'}
      schema:
        openAPIV3Schema:
          type: object
          description: A named set of host port numbers, and the sources that may reach them.
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata:
              type: object
              properties:
                name: {type: string, maxLength: 63}
            spec:
              type: object
              required: [ports]
              x-kubernetes-validations:
                - rule: 'has(self.name) == has(oldSelf.name) && (!has(self.name) || self.name == oldSelf.name)'
                  message: name cannot change; make another PortRange
              properties:
                name:
                  description: The range's name, if that cannot be the object's, as with capitals or underscores.
                  type: string
                  maxLength: 63
                  pattern: ^[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?$
                ports:
                  description: A number, or spans such as "7000-7099,7200-7299". Both ends are included. "other" is all else that containers publish.
                  x-kubernetes-int-or-string: true
                  minimum: 1
                  maximum: 65535
                  pattern: ^(other| *[0-9]{1,5}( *- *[0-9]{1,5})?( *, *[0-9]{1,5}( *- *[0-9]{1,5})?)* *)$
                protocol:
                  description: Left out, the range is for both. Two ranges may share numbers if their protocols or their networks are disjoint.
                  type: string
                  enum: [tcp, udp]
                allow:
                  description: Addresses, CIDRs, "any", or names of sources. Without any, only the node itself gets in.
                  type: array
                  maxItems: 4096
                  items: &source
                    type: string
                    maxLength: 63
                    x-kubernetes-validations:
                      - rule: self.matches('^([A-Za-z][A-Za-z0-9_-]*|[0-9]{1,3}([.][0-9]{1,3}){3}(/([12]?[0-9]|3[0-2]))?|[0-9A-Fa-f]*:[0-9A-Fa-f:.]+(/[0-9]{1,3})?)$')
                        message: write an address, a CIDR, "any", or the name of a source; define a host name or a URL under sources in the chart's values
                deny:
                  description: Sources that are shut out, as by a ban.
                  type: array
                  maxItems: 4096
                  items: *source
                exempt:
                  description: Sources that no ban, deny or perSource touches. It allows nobody by itself.
                  type: array
                  maxItems: 4096
                  items: *source
                permit:
                  description: The most that a port's own sources may let in. The default is allow.
                  type: array
                  maxItems: 4096
                  items: *source
                cooldown:
                  description: How long a released number is avoided. The default is 1m.
                  type: string
                  pattern: ^(0|([0-9]+(\.[0-9]+)?(ms|s|m|h))+)$
                nodes:
                  description: Limits the range to Nodes with these labels.
                  type: object
                  additionalProperties: {type: string}
                managedBy:
                  description: Who picks the numbers. The default is berth.
                  type: string
                  enum: [berth, agones, nomad, marathon, docker]
                open:
                  description: Whether the sources reach only claimed numbers, or all.
                  type: string
                  enum: [claimed, always]
                network:
                  description: A CIDR in which the range has an address of its own on each node.
                  type: string
                  format: cidr
                guardTarget:
                  description: Other hosts need the same sources at the Pod's own address, also at a GameServer's. Off for Pods unless it is set.
                  type: boolean
                grantable:
                  description: The longest grant that a token of role access may make. Without it, only admins make grants.
                  type: string
                  pattern: ^(0|([0-9]+(\.[0-9]+)?(ms|s|m|h))+)$
                perSource:
                  description: Limits what one caller may send.
                  type: object
                  properties:
                    flows: {type: integer, minimum: 1}
                    packetsPerSecond: {type: integer, minimum: 1}
                blockSize:
                  description: Grant only whole blocks of this many numbers. Nodes then advertise blocks.
                  type: integer
                  minimum: 1
                  maximum: 65535
                namespaces:
                  description: The only namespaces that may use the range. Without the key, all may.
                  type: array
                  minItems: 1
                  items:
                    type: string
                    pattern: ^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$
            status:
              type: object
              properties:
                observedGeneration: {type: integer, format: int64}
                applied:
                  description: The last spec that Berth accepted, with its defaults. It stays in force while a later one is refused.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                openTo: {type: string}
                usage:
                  description: Numbers, summed over the nodes that have the range.
                  type: object
                  properties:
                    nodes: {type: integer}
                    used: {type: integer}
                    free: {type: integer}
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      reason: {type: string}
                      message: {type: string}
                      observedGeneration: {type: integer, format: int64}
                      lastTransitionTime: {type: string, format: date-time}
