package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/aws/retry"
	"github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"
	"github.com/aws/smithy-go"
	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall/export"
	"github.com/berth/berth/internal/platform/cloud/adapter"
)

func awsCommand(o *options) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "aws --security-group ID",
		Short:   "Keep the inbound rules of an AWS security group",
		Example: "  berth-cloud aws --security-group sg-0123456789abcdef0 --region eu-north-1 --dry-run",
		Args:    cobra.NoArgs,
	}
	id := cmd.Flags().String("security-group", "", "`ID` of a security group that the nodes have")
	region := cmd.Flags().String("region", "", "the group's `REGION` (default $AWS_REGION, else that of the profile)")
	_ = cmd.MarkFlagRequired("security-group") // the flag exists
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if !regexp.MustCompile(`^sg-[0-9a-f]+$`).MatchString(*id) {
			return fmt.Errorf("--security-group %q is not an ID such as sg-0123456789abcdef0", *id)
		}
		return o.run(cmd, func(ctx context.Context, mark adapter.Mark) (adapter.Config, error) {
			settings, err := config.LoadDefaultConfig(ctx, config.WithRegion(*region))
			if err == nil && settings.Region == "" {
				err = errors.New("no AWS region is set; give --region")
			}
			return adapter.Config{
				Cloud: api.AWS, Firewall: &securityGroup{ec2: ec2.NewFromConfig(settings), id: *id, mark: mark},
				Name: fmt.Sprintf("aws.%s.%s", *id, mark), Title: "AWS security group " + *id, NoteName: "the group's tag " + mark.Tag(),
			}, err
		})
	}
	return cmd
}

// securityGroup is an [adapter.Firewall]. A rule's description has the mark, and a tag of the group the note.
type securityGroup struct {
	ec2  *ec2.Client
	id   string
	mark adapter.Mark
	// own has the marked rules of the last listing, by name, each with one source.
	own map[string]types.IpPermission
}

func (g *securityGroup) Read(ctx context.Context) (l adapter.Listing, err error) {
	var groups []types.SecurityGroup
	// A page may be empty and still have a successor.
	for pages := ec2.NewDescribeSecurityGroupsPaginator(g.ec2, &ec2.DescribeSecurityGroupsInput{GroupIds: []string{g.id}}); pages.HasMorePages(); {
		page, err := pages.NextPage(ctx)
		if err != nil {
			return l, awsError(err)
		}
		groups = append(groups, page.SecurityGroups...)
	}
	if len(groups) != 1 {
		return l, errors.New("there is no such group in this account and region")
	}
	return g.listing(groups[0]), nil
}

func (g *securityGroup) listing(group types.SecurityGroup) (l adapter.Listing) {
	for _, tag := range group.Tags {
		if aws.ToString(tag.Key) == g.mark.Tag() {
			l.Note = aws.ToString(tag.Value)
		}
	}
	g.own = map[string]types.IpPermission{}
	for _, grouped := range group.IpPermissions {
		for _, r := range singleRules(grouped) {
			flows, name := r.flows(), fmt.Sprintf("%s %d-%d from %s", aws.ToString(r.IpProtocol), aws.ToInt32(r.FromPort), aws.ToInt32(r.ToPort), r.source)
			plain := len(flows.Sources) > 0 && (flows.Protocol == api.TCP || flows.Protocol == api.UDP)
			if plain {
				name = export.AWSName(flows)
			}
			if own, marked := g.mark.Read(name, r.description, flows); marked {
				own.Altered = own.Altered || !plain
				l.Own, g.own[name] = append(l.Own, own), r.IpPermission
				continue
			}
			other := adapter.Other{Name: fmt.Sprintf("%q", r.description), Flows: flows, Unlisted: len(r.PrefixListIds) > 0}
			if r.description == "" {
				other.Name = "for " + r.source
			}
			if plain {
				other.Takes = name
			}
			l.Others = append(l.Others, other)
		}
	}
	return l
}

// singleRule is a permission with one source.
type singleRule struct {
	types.IpPermission
	source, description string
}

// singleRules undoes the grouping by protocol and ports in which AWS lists rules.
func singleRules(p types.IpPermission) (rules []singleRule) {
	add := func(one types.IpPermission, source, description *string) {
		one.IpProtocol, one.FromPort, one.ToPort = p.IpProtocol, p.FromPort, p.ToPort
		rules = append(rules, singleRule{one, aws.ToString(source), aws.ToString(description)})
	}
	for _, s := range p.IpRanges {
		add(types.IpPermission{IpRanges: []types.IpRange{s}}, s.CidrIp, s.Description)
	}
	for _, s := range p.Ipv6Ranges {
		add(types.IpPermission{Ipv6Ranges: []types.Ipv6Range{s}}, s.CidrIpv6, s.Description)
	}
	for _, s := range p.PrefixListIds {
		add(types.IpPermission{PrefixListIds: []types.PrefixListId{s}}, s.PrefixListId, s.Description)
	}
	for _, s := range p.UserIdGroupPairs {
		add(types.IpPermission{UserIdGroupPairs: []types.UserIdGroupPair{s}}, s.GroupId, s.Description)
	}
	return rules
}

// flows has no ports for another protocol than TCP and UDP, and no sources but a CIDR.
func (r singleRule) flows() (f export.Flows) {
	f.Protocol = protocolOf(aws.ToString(r.IpProtocol))
	switch f.Protocol {
	case api.TCPUDP:
		f.Ports = everyPort()
	case api.TCP, api.UDP:
		f.Ports = api.Spans{{First: api.HostPort(max(aws.ToInt32(r.FromPort), 0)), Last: api.HostPort(aws.ToInt32(r.ToPort))}}
	}
	if source, err := netip.ParsePrefix(r.source); err == nil {
		f.Sources = []netip.Prefix{source.Masked()}
	}
	return f
}

// Put adds all new rules in one call, so that AWS takes all or none. Of the others, only the description can differ.
func (g *securityGroup) Put(ctx context.Context, rules []export.CloudRule) (err error) {
	var added, described []types.IpPermission
	for _, r := range rules {
		if _, exists := g.own[r.Name]; exists {
			described = g.withRule(described, r)
		} else {
			added = g.withRule(added, r)
		}
	}
	if len(described) > 0 {
		_, err = g.ec2.UpdateSecurityGroupRuleDescriptionsIngress(ctx, &ec2.UpdateSecurityGroupRuleDescriptionsIngressInput{GroupId: &g.id, IpPermissions: described})
	}
	if len(added) > 0 && err == nil {
		_, err = g.ec2.AuthorizeSecurityGroupIngress(ctx, &ec2.AuthorizeSecurityGroupIngressInput{GroupId: &g.id, IpPermissions: added})
	}
	return awsError(err)
}

// withRule adds a rule to the permission for its protocol and ports.
func (g *securityGroup) withRule(list []types.IpPermission, r export.CloudRule) []types.IpPermission {
	protocol, first, last := string(r.Protocol), int32(r.Ports[0].First), int32(r.Ports[0].Last)
	i := slices.IndexFunc(list, func(p types.IpPermission) bool {
		return *p.IpProtocol == protocol && *p.FromPort == first && *p.ToPort == last
	})
	if i < 0 {
		i, list = len(list), append(list, types.IpPermission{IpProtocol: &protocol, FromPort: &first, ToPort: &last})
	}
	source, description := r.Sources[0].String(), g.mark.Describe(r)
	if r.Sources[0].Addr().Is4() {
		list[i].IpRanges = append(list[i].IpRanges, types.IpRange{CidrIp: &source, Description: &description})
	} else {
		list[i].Ipv6Ranges = append(list[i].Ipv6Ranges, types.Ipv6Range{CidrIpv6: &source, Description: &description})
	}
	return list
}

func (g *securityGroup) Remove(ctx context.Context, names []string) error {
	input := &ec2.RevokeSecurityGroupIngressInput{GroupId: &g.id}
	for _, name := range names {
		input.IpPermissions = append(input.IpPermissions, g.own[name])
	}
	_, err := g.ec2.RevokeSecurityGroupIngress(ctx, input)
	return awsError(err)
}

func (g *securityGroup) SetNote(ctx context.Context, text string) error {
	_, err := g.ec2.CreateTags(ctx, &ec2.CreateTagsInput{Resources: []string{g.id}, Tags: []types.Tag{{Key: new(g.mark.Tag()), Value: &text}}})
	return awsError(err)
}

// awsError tells a refusal from what may pass. It drops the request's ID, so that one cause is one message.
func awsError(err error) error {
	answer, answered := errors.AsType[smithy.APIError](err)
	if !answered {
		return err
	}
	code := answer.ErrorCode()
	short := fmt.Errorf("%s: %s", code, answer.ErrorMessage())
	_, throttled := retry.DefaultThrottleErrorCodes[code]
	switch {
	case !throttled && strings.HasSuffix(code, "LimitExceeded"):
		return adapter.PastQuota(short)
	case strings.HasPrefix(code, "InvalidParameter") || code == "UnauthorizedOperation":
		return adapter.Refusal{Err: short}
	}
	return short
}
