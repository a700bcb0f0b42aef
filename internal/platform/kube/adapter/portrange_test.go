package adapter

import (
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"sigs.k8s.io/yaml"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/lab"
)

// jsonSchema is as much of a schema as says which keys there are.
type jsonSchema struct {
	Properties  map[string]jsonSchema `json:"properties"`
	Definitions map[string]jsonSchema `json:"definitions"`
}

// keys returns the schema's keys, and those of its objects as "OUTER.INNER".
func (s jsonSchema) keys() (keys []string) {
	for key := range maps.Keys(s.Properties) {
		keys = append(keys, key)
		for _, inner := range s.Properties[key].keys() {
			keys = append(keys, key+"."+inner)
		}
	}
	return slices.Sorted(slices.Values(keys))
}

// keysOf is jsonSchema.keys for a Go type.
func keysOf(t reflect.Type) (keys []string) {
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	if t.Kind() != reflect.Struct {
		return nil
	}
	for field := range t.Fields() {
		if key, _, _ := strings.Cut(field.Tag.Get("json"), ","); key != "" {
			keys = append(keys, key)
			for _, inner := range keysOf(field.Type) {
				keys = append(keys, key+"."+inner)
			}
		}
	}
	return slices.Sorted(slices.Values(keys))
}

// The API server drops a key that the CRD lacks, and Helm refuses one that its schema lacks.
func TestTheSchemasHaveEveryKeyOfARange(t *testing.T) {
	var crd struct {
		Spec struct {
			Versions []struct {
				Schema struct {
					OpenAPIV3Schema jsonSchema `json:"openAPIV3Schema"`
				} `json:"schema"`
			} `json:"versions"`
		} `json:"spec"`
	}
	must(t, yaml.Unmarshal([]byte(portRangeCRD), &crd))
	text, err := os.ReadFile(filepath.Join(lab.Root(t), "deploy", "helm", "berth", "values.schema.json"))
	must(t, err)
	var chart jsonSchema
	must(t, yaml.Unmarshal(text, &chart))
	for file, schema := range map[string]jsonSchema{
		"portrange-crd.yaml": crd.Spec.Versions[0].Schema.OpenAPIV3Schema.Properties["spec"],
		"values.schema.json": chart.Definitions["range"],
	} {
		if diff := cmp.Diff(keysOf(reflect.TypeFor[api.Range]()), schema.keys()); diff != "" {
			t.Errorf("%s must have the keys of api.Range (-), but has (+):\n%s", file, diff)
		}
	}
}
