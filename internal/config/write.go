package config

import (
	"io"

	"go.yaml.in/yaml/v3"

	"github.com/berth/berth/api"
)

type writtenRange struct {
	Name        string        `yaml:"name"`
	Ports       string        `yaml:"ports"`
	Protocol    api.Protocol  `yaml:"protocol,omitempty"`
	Allow       []api.Source  `yaml:"allow,flow"`
	Deny        []api.Source  `yaml:"deny,omitempty,flow"`
	Exempt      []api.Source  `yaml:"exempt,omitempty,flow"`
	Permit      []api.Source  `yaml:"permit,omitempty,flow"`
	Cooldown    string        `yaml:"cooldown,omitempty"`
	Nodes       api.Labels    `yaml:"nodes,omitempty,flow"`
	ManagedBy   api.Manager   `yaml:"managedBy,omitempty"`
	Open        api.Open      `yaml:"open,omitempty"`
	Network     string        `yaml:"network,omitempty"`
	GuardTarget *bool         `yaml:"guardTarget,omitempty"`
	Grantable   string        `yaml:"grantable,omitempty"`
	PerSource   writtenLimits `yaml:"perSource,omitempty,flow"`
	BlockSize   int           `yaml:"blockSize,omitempty"`
	Namespaces  []string      `yaml:"namespaces,omitempty,flow"`
}

type writtenLimits struct {
	Flows            int `yaml:"flows,omitempty"`
	PacketsPerSecond int `yaml:"packetsPerSecond,omitempty"`
}

// WriteRanges prints ranges as a berth.yaml, leaving out what is the default.
func WriteRanges(w io.Writer, ranges []api.Range) error {
	var file struct {
		Ranges []writtenRange `yaml:"ranges"`
	}
	for _, r := range ranges {
		out := writtenRange{Name: r.Name, Ports: r.Ports.String(), Allow: r.Allow, Nodes: r.Nodes, GuardTarget: r.GuardTarget, BlockSize: r.BlockSize, Namespaces: r.Namespaces}
		out.Protocol, out.Deny, out.Exempt, out.Permit = r.Protocol, r.Deny, r.Exempt, r.Permit
		if r.ManagedBy.Foreign() {
			out.ManagedBy = r.ManagedBy
		}
		if r.Open != r.ManagedBy.DefaultOpen() {
			out.Open = r.Open
		}
		if r.Cooldown != nil && *r.Cooldown != api.DefaultCooldown {
			out.Cooldown = r.Cooldown.String()
		}
		out.PerSource = writtenLimits(r.PerSource)
		if r.Grantable > 0 {
			out.Grantable = r.Grantable.String()
		}
		if r.Network.IsValid() {
			out.Network = r.Network.String()
		}
		file.Ranges = append(file.Ranges, out)
	}
	enc := yaml.NewEncoder(w)
	enc.SetIndent(2)
	if err := enc.Encode(file); err != nil {
		return err
	}
	return enc.Close()
}
