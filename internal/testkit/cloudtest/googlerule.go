package cloudtest

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"path"
	"regexp"
	"slices"
)

// GoogleNamePattern is that of a rule's name in the discovery document.
const GoogleNamePattern = `[a-z](?:[-a-z0-9]{0,61}[a-z0-9])?`

// GoogleRule is the discovery document's Firewall.
type GoogleRule struct {
	Name                  string          `json:"name"`
	Description           string          `json:"description,omitempty"`
	Network               string          `json:"network"`
	Direction             string          `json:"direction"`
	Priority              int             `json:"priority"`
	Disabled              bool            `json:"disabled"`
	Allowed               []GooglePorts   `json:"allowed,omitempty"`
	Denied                []GooglePorts   `json:"denied,omitempty"`
	SourceRanges          []string        `json:"sourceRanges,omitempty"`
	SourceTags            []string        `json:"sourceTags,omitempty"`
	SourceServiceAccounts []string        `json:"sourceServiceAccounts,omitempty"`
	DestinationRanges     []string        `json:"destinationRanges,omitempty"`
	TargetTags            []string        `json:"targetTags,omitempty"`
	TargetServiceAccounts []string        `json:"targetServiceAccounts,omitempty"`
	LogConfig             json.RawMessage `json:"logConfig,omitempty"`
}

// GooglePorts is one entry of what a rule allows or denies.
type GooglePorts struct {
	IPProtocol string   `json:"IPProtocol"`
	Ports      []string `json:"ports,omitempty"`
}

// readRule checks a request's rule, and fills in Google's defaults.
func readRule(r *http.Request) (GoogleRule, error) {
	rule, body := GoogleRule{Direction: "INGRESS", Priority: 1000, Network: "default"}, json.NewDecoder(r.Body)
	body.DisallowUnknownFields()
	if err := body.Decode(&rule); err != nil {
		return rule, err
	}
	rule.Network = fmt.Sprintf("https://www.googleapis.com/compute/v1/projects/%s/global/networks/%s", r.PathValue("project"), path.Base(rule.Network))
	if len(rule.SourceRanges)+len(rule.SourceTags)+len(rule.SourceServiceAccounts) == 0 {
		rule.SourceRanges = []string{"0.0.0.0/0"}
	}
	families := map[bool]bool{}
	for _, text := range slices.Concat(rule.SourceRanges, rule.DestinationRanges) {
		p, err := netip.ParsePrefix(text)
		if err != nil {
			return rule, err
		}
		families[p.Addr().Is4()] = true
	}
	switch {
	case !regexp.MustCompile("^"+GoogleNamePattern+"$").MatchString(rule.Name) || rule.Name != cmp.Or(r.PathValue("firewall"), rule.Name):
		return rule, fmt.Errorf("invalid value for field 'resource.name': '%s'", rule.Name)
	case len(rule.Allowed) > 0 == (len(rule.Denied) > 0):
		return rule, errors.New("exactly one of allowed and denied must be given")
	case len(families) > 1:
		return rule, errors.New("a rule cannot mix IPv4 and IPv6")
	case len(rule.SourceRanges) > 5000:
		return rule, errors.New("a rule has at most 5000 source ranges")
	}
	return rule, nil
}
