package xds

import (
	"strings"
	"testing"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"github.com/envoyproxy/go-control-plane/pkg/resource/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/berth/berth/api"
)

func TestALargeFirstRequestNeedsATokenInTheHeader(t *testing.T) {
	f := start(t, nil)
	for name, c := range map[string]struct {
		header string
		size   int
		want   codes.Code
	}{
		"small, without a header":   {"", api.MaxRequestBytes / 2, codes.OK},
		"large, without a header":   {"", api.MaxRequestBytes, codes.Unauthenticated},
		"large, with a wrong token": {"wrong", api.MaxRequestBytes, codes.Unauthenticated},
		"large, with the token":     {secret, 5 * api.MaxRequestBytes, codes.OK},
	} {
		t.Run(name, func(t *testing.T) {
			ctx, client := dial(t, f.address, c.header)
			if c.header == "" {
				ctx = metadata.NewOutgoingContext(ctx, nil)
			}
			stream, err := client.DeltaAggregatedResources(ctx)
			must(t, err)
			must(t, stream.Send(&discoveryv3.DeltaDiscoveryRequest{TypeUrl: resource.ClusterType, Node: &corev3.Node{
				Id:       strings.Repeat("x", c.size),
				Metadata: &structpb.Struct{Fields: map[string]*structpb.Value{tokenKey: structpb.NewStringValue(secret)}},
			}}))
			_, err = stream.Recv()
			if status.Code(err) != c.want || err != nil && !strings.Contains(err.Error(), "more than 1 MiB") {
				t.Errorf("got %v, want %s", err, c.want)
			}
		})
	}
}
