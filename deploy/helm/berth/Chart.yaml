apiVersion: v2
name: berth
description: Host ports from named ranges for any Pod, with a firewall and discovery
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
keywords: [hostport, firewall, agones, argo-rollouts]
