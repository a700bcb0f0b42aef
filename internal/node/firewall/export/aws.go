package export

import (
	"fmt"
	"io"
	"strings"

	"github.com/berth/berth/api"
)

// awsDefaultQuota is how many inbound rules of each family a security group takes by default.
const awsDefaultQuota = 60

// awsRule is an aws_vpc_security_group_ingress_rule.
type awsRule struct {
	Group       string       `json:"security_group_id"`
	Description string       `json:"description"`
	Protocol    api.Protocol `json:"ip_protocol"`
	From        api.HostPort `json:"from_port"`
	To          api.HostPort `json:"to_port"`
	IPv4        string       `json:"cidr_ipv4,omitempty"`
	IPv6        string       `json:"cidr_ipv6,omitempty"`
}

// AWS writes Terraform JSON with the ingress rules of a security group. Each
// is named after what it allows, so that a change leaves the others in place.
func AWS(w io.Writer, guards []Range) (warnings []string, err error) {
	rules := map[string]awsRule{}
	for _, f := range families() {
		before := len(rules)
		for _, g := range guards {
			for _, source := range f.sources(g) {
				addAWSRules(rules, g, f, source)
			}
		}
		if n := len(rules) - before; n > awsDefaultQuota {
			warnings = append(warnings, fmt.Sprintf("there are %d %s rules, and a security group takes %d unless that quota has been raised", n, f.name, awsDefaultQuota))
		}
	}
	for _, g := range guards {
		if g.Network.IsValid() && len(g.Sources) > 0 {
			warnings = append(warnings, fmt.Sprintf("range %q is guarded only in %s, but a security group opens its ports at every address of an interface", g.Name, g.Network))
		}
	}
	variables := map[string]variable{"berth_security_group_id": {Type: "string", Description: "The security group of Berth's nodes."}}
	return warnings, writeModule(w, variables, "aws_vpc_security_group_ingress_rule", rules)
}

func addAWSRules(rules map[string]awsRule, g Range, f family, source string) {
	for _, span := range g.Ports {
		for _, protocol := range g.protocols() {
			rule := awsRule{Group: "${var.berth_security_group_id}", Description: "Berth range " + g.Name, Protocol: protocol, From: span.First, To: span.Last, IPv6: source}
			if f.is4 {
				rule.IPv4, rule.IPv6 = source, ""
			}
			rules[fmt.Sprintf("berth_%s_%s_%s_%s", slug(g.Name), protocol, span, strings.NewReplacer(".", "-", ":", "_", "/", "_").Replace(source))] = rule
		}
	}
}
