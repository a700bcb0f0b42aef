package adapter

import (
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/platform/nomad"
)

// DefaultCluster is the name of a Nomad cluster that is given none.
const DefaultCluster = "default"

// The labels of claims, reservations and nodes.
const (
	clusterLabel    = "berth.nomad.cluster"
	regionLabel     = "berth.nomad.region"
	namespaceLabel  = nomad.NamespaceLabel
	jobLabel        = nomad.JobLabel
	allocationLabel = "berth.nomad.allocation"
	// portLabel is GROUP/LABEL of the port for which a number is reserved.
	portLabel = "berth.nomad.port"
	// submittedLabel says how far the job of a reserved number has come. Without
	// it, that Nomad lacks the job is no sign of a purge.
	submittedLabel = "berth.nomad.submitted"
	// checksLabel is the last result of a service's checks.
	checksLabel = "berth.nomad.checks"
)

// The values of submittedLabel.
const (
	submittedSoon = "soon" // the job was on its way to Nomad when the number was reserved
	submittedSeen = "true" // sync has seen the job with the number
)

// adapterName is that under which a sync reports to the servers. The region may be empty.
func adapterName(cluster, region string) string {
	return strings.TrimSuffix(nomad.NamePrefix+cluster+"."+region, ".")
}

func (k jobKey) labels(cluster string) api.Labels {
	return api.Labels{clusterLabel: cluster, namespaceLabel: k.namespace, jobLabel: k.id}
}

func jobOf(labels api.Labels) jobKey { return jobKey{labels[namespaceLabel], labels[jobLabel]} }
