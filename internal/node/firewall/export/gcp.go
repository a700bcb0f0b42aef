package export

import (
	"io"
	"strings"

	"github.com/berth/berth/api"
)

// gcpMostSources is how many networks one rule takes.
const gcpMostSources = 5000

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

// GCP writes Terraform JSON with Google's firewall rules.
func GCP(w io.Writer, guards []Range) (warnings []string, err error) {
	rules := map[string]gcpRule{}
	for _, r := range CloudRules(api.GCP, guards) {
		rule := gcpRule{
			Name: "berth-" + r.Name, Network: "${var.berth_network}", Description: "Berth " + r.For.String(),
			Direction: "INGRESS", Sources: Texts(r.Sources), TargetTags: "${var.berth_target_tags}",
		}
		for _, protocol := range r.Protocol.Each() {
			rule.Allow = append(rule.Allow, gcpAllow{protocol, strings.Split(r.Ports.String(), ",")})
		}
		if len(r.To) > 0 {
			rule.Destinations = Texts(r.To)
		}
		rules[rule.Name] = rule
	}
	variables := map[string]variable{
		"berth_network":     {Type: "string", Description: "The name or self_link of the network."},
		"berth_target_tags": {Type: "list(string)", Description: "The network tags of Berth's nodes. An empty list means every instance of the network."},
	}
	return nil, writeModule(w, variables, "google_compute_firewall", rules)
}
