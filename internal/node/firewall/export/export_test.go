package export

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/hashicorp/hcl/v2/hclsyntax"

	"github.com/berth/berth/api"
)

func guards(t *testing.T, ranges ...api.Range) []Range {
	all, err := Guards(append([]api.Range{
		{Name: "game", Ports: api.Spans{{First: 7000, Last: 7099}}, Allow: []api.Source{"any"}},
		{Name: "Tools.x", Ports: api.Spans{{First: 7100, Last: 7199}, {First: 7300, Last: 7300}}, Allow: []api.Source{"10.1.0.0/24", "10.1.0.7"}},
		{Name: "closed", Ports: api.Spans{{First: 8000, Last: 8099}}},
	}, ranges...), nil, false)
	if err != nil {
		t.Fatal(err)
	}
	return all
}

// resources returns each resource's arguments on one line.
func resources(t *testing.T, file []byte, kind string) (lines []string) {
	var m module[map[string]json.RawMessage]
	if err := json.Unmarshal(file, &m); err != nil {
		t.Fatal(err)
	}
	for name, arguments := range m.Resources[kind] {
		line, _ := json.Marshal(arguments)
		if !hclsyntax.ValidIdentifier(name) {
			t.Errorf("%q cannot name a resource", name)
		}
		for _, use := range regexp.MustCompile(`var\.(\w+)`).FindAllSubmatch(line, -1) {
			if _, declared := m.Variables[string(use[1])]; !declared {
				t.Errorf("%s is not among %v", use[0], slices.Collect(maps.Keys(m.Variables)))
			}
		}
		lines = append(lines, string(line))
	}
	return lines
}

func TestAWS(t *testing.T) {
	var file bytes.Buffer
	if warnings, err := AWS(&file, guards(t)); err != nil || warnings != nil {
		t.Fatal(warnings, err)
	}
	got := resources(t, file.Bytes(), "aws_vpc_security_group_ingress_rule")
	for _, want := range []string{
		`{"cidr_ipv6":"::/0","description":"Berth range game","from_port":7000,"ip_protocol":"udp","security_group_id":"${var.berth_security_group_id}","to_port":7099}`,
		`{"cidr_ipv4":"10.1.0.0/24","description":"Berth range Tools.x","from_port":7300,"ip_protocol":"tcp","security_group_id":"${var.berth_security_group_id}","to_port":7300}`,
	} {
		if len(got) != 8 || !slices.Contains(got, want) {
			t.Errorf("want 8 rules, with %s; got\n%s", want, strings.Join(got, "\n"))
		}
	}

	many := api.Range{Name: "many", Ports: api.Spans{{First: 1, Last: 1}}, Network: netip.MustParsePrefix("10.9.0.0/24")}
	for i := range 30 {
		many.Allow = append(many.Allow, api.Source(fmt.Sprint("10.2.0.", i)))
	}
	if warnings, _ := AWS(&file, guards(t, many)); len(warnings) != 2 || !strings.Contains(warnings[0], "66 ipv4 rules") {
		t.Errorf("got the warnings %q", warnings)
	}
}

func TestGCP(t *testing.T) {
	var file bytes.Buffer
	own := api.Range{Name: "tools_x", Ports: api.Spans{{First: 1, Last: 2}}, Allow: []api.Source{"any"}, Network: netip.MustParsePrefix("10.9.0.0/24")}
	if _, err := GCP(&file, guards(t, own)); err != nil {
		t.Fatal(err)
	}
	got := strings.Join(resources(t, file.Bytes(), "google_compute_firewall"), "\n")
	names := regexp.MustCompile(`"name":"[a-z][-a-z0-9]{0,61}[a-z0-9]"`).FindAllString(got, -1)
	if slices.Sort(names); len(slices.Compact(names)) != 4 || strings.Contains(got, "closed") {
		t.Errorf("want four rules with valid, different names, and none for a closed range; got\n%s", got)
	}
	for _, want := range []string{
		`"allow":[{"protocol":"tcp","ports":["7100-7199","7300"]},{"protocol":"udp","ports":["7100-7199","7300"]}]`,
		`"name":"berth-game-ipv6","network":"${var.berth_network}","source_ranges":["::/0"],"target_tags":"${var.berth_target_tags}"`,
		`"destination_ranges":["10.9.0.0/24"],"direction":"INGRESS"`,
	} {
		if !strings.Contains(got, want) {
			t.Errorf("missing %s in\n%s", want, got)
		}
	}
}

func TestRangesOfSomeNodesNeedAChoice(t *testing.T) {
	ranges := []api.Range{{Name: "all", Ports: api.Spans{{First: 1, Last: 1}}}, {Name: "edge", Ports: api.Spans{{First: 2, Last: 2}}, Nodes: api.Labels{"pool": "edge"}}}
	if _, err := Guards(ranges, nil, false); err == nil {
		t.Error("no error")
	}
	for pool, want := range map[string]int{"edge": 2, "core": 1} {
		if got, err := Guards(ranges, api.Labels{"pool": pool}, false); err != nil || len(got) != want {
			t.Errorf("pool %s: got %v, %v", pool, got, err)
		}
	}
	if got, err := Guards(ranges, nil, true); err != nil || len(got) != 2 {
		t.Errorf("all: got %v, %v", got, err)
	}
}
