package export

import (
	"fmt"
	"io"
	"strings"

	"github.com/berth/berth/api"
)

// gcpRule is a google_compute_firewall.
type gcpRule struct {
	Name         string     `json:"name"`
	Network      string     `json:"network"`
	Description  string     `json:"description"`
	Direction    string     `json:"direction"`
	Sources      []string   `json:"source_ranges"`
	Destinations []string   `json:"destination_ranges,omitempty"`
	TargetTags   string     `json:"target_tags"`
	Allow        []gcpAllow `json:"allow"`
}

type gcpAllow struct {
	Protocol api.Protocol `json:"protocol"`
	Ports    []string     `json:"ports"`
}

// GCP writes Terraform JSON with a firewall rule for each range and family,
// since one rule cannot mix IPv4 and IPv6. A range without sources gets none:
// Google reads an empty list as everybody.
func GCP(w io.Writer, guards []Range) (warnings []string, err error) {
	rules := map[string]gcpRule{}
	for _, g := range guards {
		ports := strings.Split(g.Ports.String(), ",")
		for _, f := range families() {
			rule := gcpRule{
				Name: fmt.Sprintf("berth-%s-%s", slug(g.Name), f.name), Network: "${var.berth_network}", Description: "Berth range " + g.Name,
				Direction: "INGRESS", Sources: f.sources(g), TargetTags: "${var.berth_target_tags}",
			}
			for _, protocol := range g.protocols() {
				rule.Allow = append(rule.Allow, gcpAllow{protocol, ports})
			}
			if g.Network.IsValid() {
				rule.Destinations = []string{g.Network.String()}
			}
			if len(rule.Sources) > 0 {
				rules[rule.Name] = rule
			}
		}
	}
	variables := map[string]variable{
		"berth_network":     {Type: "string", Description: "The name or self_link of the network."},
		"berth_target_tags": {Type: "list(string)", Description: "The network tags of Berth's nodes. An empty list means every instance of the network."},
	}
	return nil, writeModule(w, variables, "google_compute_firewall", rules)
}
