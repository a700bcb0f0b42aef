package manifest

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"
)

func TestTheChartsKeysAreThoseOfItsSchema(t *testing.T) {
	var schema struct{ Properties map[string]json.RawMessage }
	text, err := os.ReadFile("../../../../deploy/helm/berth/values.schema.json")
	if err == nil {
		err = json.Unmarshal(text, &schema)
	}
	got, want := slices.Sorted(slices.Values(append(sharedValues(), chartValues()...))), slices.Sorted(maps.Keys(schema.Properties))
	if err != nil || !slices.Equal(got, want) {
		t.Errorf("the keys are %v, and the schema has %v (%v)", got, want, err)
	}
}

func TestClusterRanges(t *testing.T) {
	const (
		values = "image: {repository: r}\nsources: {office: [10.1.0.0/24]}\nranges: [{name: game, ports: 7000-7099, allow: [any]}]"
		object = "{apiVersion: berth.dev/v1alpha1, kind: PortRange, metadata: {name: tools}, spec: {ports: 7100-7199, allow: [office]}}"
	)
	for name, c := range map[string]struct {
		files []string
		want  string
	}{
		"values":                             {[]string{values}, "game anyone;"},
		"a source of a later file":           {[]string{object, values}, "game anyone;tools 10.1.0.0/24;"},
		"a list among other objects":         {[]string{values, "kind: List\nitems: [" + object + "]\n---\nkind: Namespace"}, "game anyone;tools 10.1.0.0/24;"},
		"later values replace ranges":        {[]string{values, "ranges: [{name: test, ports: 7000, allow: [office]}]"}, "test 10.1.0.0/24;"},
		"later values keep ranges":           {[]string{values, "logLevel: debug"}, "game anyone;"},
		"a parent chart":                     {[]string{"agones: {}\nberth: {ranges: [{name: game, ports: 7000}]}"}, "game this host only;"},
		"a source that nothing defines":      {[]string{object}, `0.yaml:1: source "office" is not`},
		"an overlap between files":           {[]string{values, strings.Replace(object, "7100-", "7050-", 1)}, `1.yaml:1: range "tools" (7050-7199) overlaps`},
		"a misspelt key":                     {[]string{"image: {}\nrnages: []"}, `0.yaml:2: unknown key "rnages"`},
		"objects of which none is PortRange": {[]string{"kind: Pod"}, "0.yaml: found no ranges"},
	} {
		var inputs []Input
		for i, text := range c.files {
			inputs = append(inputs, Input{fmt.Sprint(i, ".yaml"), []byte(text)})
		}
		file, err := ClusterRanges(inputs)
		var got string
		for _, r := range file.Ranges {
			got += r.Name + " " + r.Audience() + ";"
		}
		if err == nil && got != c.want || err != nil && !strings.HasPrefix(err.Error(), c.want) || !IsOfCluster(inputs[0]) {
			t.Errorf("%s: got %q, %v", name, got, err)
		}
	}
}
