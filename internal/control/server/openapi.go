package server

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/netip"
	"path"
	"reflect"
	"strings"

	"github.com/danielgtaylor/huma/v2"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/version"
)

// openAPI describes the route table, so that the two cannot drift apart.
func (s *Server) openAPI() ([]byte, error) {
	schemas := huma.NewMapRegistry("#/components/schemas/", schemaName)
	// huma would describe an address as IPv4 only.
	schemas.RegisterTypeAlias(reflect.TypeFor[netip.Addr](), reflect.TypeFor[string]())
	schemas.RegisterTypeAlias(reflect.TypeFor[api.NetworkSet](), reflect.TypeFor[[]string]())
	doc := &huma.OpenAPI{
		OpenAPI: "3.1.0",
		Info:    &huma.Info{Title: "Berth", Version: version.String(), Description: "Host ports from named ranges, with a firewall and discovery."},
		Components: &huma.Components{
			Schemas:         schemas,
			SecuritySchemes: map[string]*huma.SecurityScheme{"token": {Type: "http", Scheme: "bearer"}},
		},
	}
	for _, rt := range s.table {
		if rt.summary != "" {
			doc.AddOperation(rt.operation(schemas))
		}
	}
	return json.Marshal(doc)
}

// schemaName keeps the types of other systems, such as Traefik's Service, apart from the API's.
func schemaName(t reflect.Type, hint string) string {
	for t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	if from := t.PkgPath(); from != "" && from != reflect.TypeFor[api.Claim]().PkgPath() {
		return path.Base(from) + "." + huma.DefaultSchemaNamer(t, hint)
	}
	return huma.DefaultSchemaNamer(t, hint)
}

func (rt route) operation(schemas huma.Registry) *huma.Operation {
	content := func(contentType string, t reflect.Type) map[string]*huma.MediaType {
		media := &huma.MediaType{}
		if t != nil {
			media.Schema = schemas.Schema(t, true, "")
		}
		return map[string]*huma.MediaType{contentType: media}
	}
	text := &huma.Schema{Type: huma.TypeString}
	op := &huma.Operation{
		Method: rt.method, Path: rt.path, Summary: rt.summary,
		OperationID: strings.ToLower(rt.method) + strings.NewReplacer("/v1", "", "{name}", "by-name", "/", "-", ".", "-").Replace(rt.path),
		Responses: map[string]*huma.Response{
			"default": {Description: "A refusal", Content: content("application/problem+json", reflect.TypeFor[api.Error]())},
		},
	}
	if !rt.public {
		op.Security = []map[string][]string{{"token": {}}}
		op.Description = fmt.Sprintf("Roles: %v.", append([]api.Role{api.RoleAdmin}, rt.roles...))
	}
	if strings.Contains(rt.path, "{name}") {
		op.Parameters = append(op.Parameters, &huma.Param{Name: "name", In: "path", Required: true, Schema: text})
	}
	for _, p := range rt.query {
		op.Parameters = append(op.Parameters, &huma.Param{Name: p.name, In: "query", Description: p.description, Schema: text})
	}
	if rt.in != nil {
		op.RequestBody = &huma.RequestBody{Required: true, Content: content("application/json", rt.in)}
	}
	switch {
	case rt.contentType != "":
		op.Responses["200"] = &huma.Response{Description: http.StatusText(http.StatusOK), Content: content(rt.contentType, rt.out)}
	case rt.out != nil:
		op.Responses["200"] = &huma.Response{Description: http.StatusText(http.StatusOK), Content: content("application/json", rt.out)}
	default:
		op.Responses["204"] = &huma.Response{Description: "Done, or already so"}
	}
	if rt.creates {
		op.Responses["201"] = &huma.Response{Description: http.StatusText(http.StatusCreated), Content: content("application/json", rt.out)}
	}
	return op
}
