package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"reflect"
	"strings"
	"testing"

	"github.com/aws/aws-sdk-go-v2/service/ec2/types"
	"github.com/aws/smithy-go"
	compute "google.golang.org/api/compute/v1"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall/export"
	"github.com/berth/berth/internal/platform/cloud/adapter"
	"github.com/berth/berth/internal/testkit/cloudtest"
)

// These tests call nothing. test/e2e/cloud runs the program against stand-ins.

func TestTheStandInFollowsGooglesDiscoveryDocument(t *testing.T) {
	dir, err := exec.Command("go", "list", "-f", "{{.Dir}}", "google.golang.org/api/compute/v1").Output()
	text, readErr := os.ReadFile(strings.TrimSpace(string(dir)) + "/compute-api.json")
	var document struct {
		Resources map[string]struct {
			Methods map[string]struct{ HTTPMethod, Path string }
		}
		Schemas map[string]struct {
			Properties map[string]struct{ Type, Pattern string }
		}
	}
	if err := errors.Join(err, readErr, json.Unmarshal(text, &document)); err != nil {
		t.Fatal(err)
	}
	for id, route := range cloudtest.GoogleRoutes() {
		resource, name, _ := strings.Cut(id, ".")
		if m := document.Resources[resource].Methods[name]; m.HTTPMethod+" "+m.Path != route {
			t.Errorf("%s is %+v, not %s", id, m, route)
		}
	}
	properties := document.Schemas["Firewall"].Properties
	for field := range reflect.TypeFor[cloudtest.GoogleRule]().Fields() {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		if _, found := properties[name]; !found {
			t.Errorf("a rule has no %s", name)
		}
	}
	if pattern := properties["name"].Pattern; pattern != cloudtest.GoogleNamePattern {
		t.Errorf("names match %s", pattern)
	}
}

func TestAnyChangeToOneOfGooglesRulesShows(t *testing.T) {
	n := &network{project: "p", name: "net", tags: []string{"node"}, mark: "prod"}
	rule := export.CloudRule{Name: "tools-ipv4", For: api.CloudSubject{Range: "tools"}, Flows: export.Flows{
		Protocol: api.TCPUDP, Ports: api.Spans{{First: 1, Last: 2}, {First: 5, Last: 5}}, Sources: api.Networks([]api.Source{"10.1.0.0/24"}), To: []netip.Prefix{netip.MustParsePrefix("10.9.0.0/24")},
	}}
	for name, change := range map[string]func(*compute.Firewall){
		"":                     func(*compute.Firewall) {},
		"disabled":             func(f *compute.Firewall) { f.Disabled = true },
		"priority":             func(f *compute.Firewall) { f.Priority = 5 },
		"no targets":           func(f *compute.Firewall) { f.TargetTags = nil },
		"no sources":           func(f *compute.Firewall) { f.SourceRanges = nil },
		"a source's account":   func(f *compute.Firewall) { f.SourceServiceAccounts = []string{"a"} },
		"a second destination": func(f *compute.Firewall) { f.DestinationRanges = append(f.DestinationRanges, "10.8.0.0/24") },
		"all ports of UDP":     func(f *compute.Firewall) { f.Allowed[1].Ports = nil },
		"ICMP":                 func(f *compute.Firewall) { f.Allowed = append(f.Allowed, &compute.FirewallAllowed{IPProtocol: "icmp"}) },
		"network":              func(f *compute.Firewall) { f.Network += "2" },
		"description":          func(f *compute.Firewall) { f.Description = "" },
	} {
		f := n.render(rule)
		change(f)
		own := n.listing([]*compute.Firewall{f}).Own
		if same := reflect.DeepEqual(own, []adapter.Own{{CloudRule: rule}}); len(own) != 1 || same != (name == "") {
			t.Errorf("%q: read as %+v", name, own)
		}
	}
}

func TestGooglesNoteGoesIfSomebodyEnablesIt(t *testing.T) {
	n := &network{project: "p", name: "net", tags: []string{"node"}, mark: "prod"}
	for _, disabled := range []bool{true, false} {
		f := n.render(export.CloudRule{Name: noteRule})
		f.Description, f.Disabled = "text", disabled
		if l := n.listing([]*compute.Firewall{f}); l.Note != "text" || disabled != (len(l.Own) == 0) || !disabled && !l.Own[0].Altered {
			t.Errorf("disabled: %t: read as %+v", disabled, l)
		}
	}
}

func othersOf(l adapter.Listing) (texts []string) {
	for _, o := range l.Others {
		texts = append(texts, fmt.Sprint(o.Name, " ", o.Ports, " ", o.Sources, " ", o.Denies || o.Unlisted))
	}
	return texts
}

func TestWhichOfGooglesOtherRulesBearOnTheNodes(t *testing.T) {
	var rules []*compute.Firewall
	if err := json.Unmarshal([]byte(strings.ReplaceAll(`[
		{"name": "all", "network": "x/net", ALL},
		{"name": "tagged", "network": "x/net", "targetTags": ["a", "node"], "sourceRanges": ["192.0.2.7"], "allowed": [{"IPProtocol": "6", "ports": ["0-9", "5"]}]},
		{"name": "berth-prod-eu--game-ipv4", "network": "x/net", "targetTags": ["eu"], ALL},
		{"name": "off", "network": "x/net", "disabled": true, ALL},
		{"name": "out", "network": "x/net", "direction": "EGRESS", ALL},
		{"name": "elsewhere", "network": "x/other", ALL},
		{"name": "first", "network": "x/net", "priority": 1000, "denied": [{"IPProtocol": "udp"}]},
		{"name": "later", "network": "x/net", "priority": 1001, "denied": [{"IPProtocol": "udp"}]}
	]`, "ALL", `"allowed": [{"IPProtocol": "all"}]`)), &rules); err != nil {
		t.Fatal(err)
	}
	l := (&network{name: "net", tags: []string{"node"}, mark: "prod"}).listing(rules)
	if got := fmt.Sprint(othersOf(l)); len(l.Own) > 0 || got != "[all 1-65535 [0.0.0.0/0] false tagged 0-9 [192.0.2.7/32] false first 1-65535 [0.0.0.0/0] true]" {
		t.Errorf("got %s and %v", got, l.Own)
	}
}

func TestOnlyMarkedRulesOfAGroupAreOwn(t *testing.T) {
	described := func(cidr, text string) types.IpRange { return types.IpRange{CidrIp: &cidr, Description: &text} }
	l := (&securityGroup{mark: "prod"}).listing(types.SecurityGroup{IpPermissions: []types.IpPermission{
		{IpProtocol: new("tcp"), FromPort: new(int32(1)), ToPort: new(int32(2)), IpRanges: []types.IpRange{
			described("10.1.0.0/24", "berth:prod range a"), described("10.2.0.0/24", "berth:prod-eu range a"),
		}},
		{IpProtocol: new("-1"), IpRanges: []types.IpRange{described("10.3.0.0/24", "berth:prod range a")}, PrefixListIds: []types.PrefixListId{{PrefixListId: new("pl-1")}}},
	}})
	if got := fmt.Sprint(othersOf(l)); got != `["berth:prod-eu range a" 1-2 [10.2.0.0/24] false for pl-1 1-65535 [] true]` || len(l.Own) != 2 || l.Own[0].Altered || !l.Own[1].Altered {
		t.Errorf("got %s and %+v", got, l.Own)
	}
}

func TestThrottlingIsNoRefusal(t *testing.T) {
	fromAWS := func(code string) error { return awsError(&smithy.GenericAPIError{Code: code}) }
	for want, all := range map[bool][]error{
		true:  {fromAWS("RulesPerSecurityGroupLimitExceeded"), fromAWS("UnauthorizedOperation"), classify(403, "QUOTA_EXCEEDED", ""), classify(400, "invalid", "")},
		false: {fromAWS("RequestLimitExceeded"), fromAWS("InvalidPermission.Duplicate"), classify(403, "rateLimitExceeded", ""), classify(400, "resourceNotReady", ""), classify(409, "alreadyExists", "")},
	} {
		for _, err := range all {
			if _, refused := errors.AsType[adapter.Refusal](err); refused != want {
				t.Errorf("%v is a refusal: %t", err, refused)
			}
		}
	}
}
