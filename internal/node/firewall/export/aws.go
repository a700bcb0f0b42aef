package export

import (
	"fmt"
	"io"

	"github.com/berth/berth/api"
)

// A security group takes this many inbound rules of each family by default, and with the highest quota.
const (
	awsDefaultQuota = 60
	awsMostRules    = 1000
)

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
	all := CloudRules(api.AWS, guards)
	for _, r := range all {
		source := r.Sources[0]
		rule := awsRule{Group: "${var.berth_security_group_id}", Description: "Berth " + r.For.String(), Protocol: r.Protocol, From: r.Ports[0].First, To: r.Ports[0].Last, IPv6: source.String()}
		if source.Addr().Is4() {
			rule.IPv4, rule.IPv6 = rule.IPv6, ""
		}
		rules[fmt.Sprintf("berth_%s_%s", slug(r.For.Range), r.Name)] = rule
	}
	warnings = AWSQuota(all)
	for _, g := range guards {
		if g.Network.IsValid() && len(g.Sources) > 0 {
			warnings = append(warnings, fmt.Sprintf("range %q is guarded only in %s, but a security group opens its ports at every address of an interface", g.Name, g.Network))
		}
	}
	variables := map[string]variable{"berth_security_group_id": {Type: "string", Description: "The security group of Berth's nodes."}}
	return warnings, writeModule(w, variables, "aws_vpc_security_group_ingress_rule", rules)
}

// AWSQuota warns of each family that has more rules than a security group takes by default.
func AWSQuota(rules []CloudRule) (warnings []string) {
	count := map[bool]int{}
	for _, r := range rules {
		count[r.Sources[0].Addr().Is4()]++
	}
	for _, f := range families() {
		if n := count[f.is4]; n > awsDefaultQuota {
			warnings = append(warnings, fmt.Sprintf("there are %d %s rules, and a security group takes %d unless that quota has been raised", n, f.name, awsDefaultQuota))
		}
	}
	return warnings
}
